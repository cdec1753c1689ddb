"""Attention over a cache of keys and values that lies in pages."""
