"""Decides whether a recording still holds: what a call depends on, and whether that has changed."""
