"""The "stretto" logger, and the variable that sets its level."""

import logging
import os

logger = logging.getLogger("stretto")

_LEVELS = ("debug", "info", "warning", "error", "critical")


def configure_from_environment() -> None:
    """Applies STRETTO_LOG. Messages go to standard error unless the application has its own handler."""
    level = os.environ.get("STRETTO_LOG", "")
    if not level:
        return
    if level.lower() not in _LEVELS:
        raise ValueError(f"STRETTO_LOG must be one of {', '.join(_LEVELS)}; got {level!r}")
    logger.setLevel(level.upper())
    if not logger.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("stretto %(levelname)s: %(message)s"))
        logger.addHandler(handler)
