"""Backends for video that attend to some tiles of keys."""
