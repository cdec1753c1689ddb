"""`stretto generate --prompts`: a file of prompts, made here or on a Ray cluster."""
