"""From a request to a picture or a video.

`request` says what is wanted, `resolve` checks that against the model, and `generator` makes it. `batch/`
does so for a file of prompts, here or on a Ray cluster.
"""
