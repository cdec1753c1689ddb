"""The installed version."""

from importlib import import_module


def version() -> str:
    return str(import_module("importlib.metadata").version("stretto"))  # which is slow to import
