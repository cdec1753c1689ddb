"""From a folder, a hub id or a file to a diffusers pipeline, with its adapters; and seeded models."""
