"""What `stretto bench` can time: real architectures, each at a default shape that a small machine can run.

Imports nothing heavy. A new architecture is one entry in one of the files here.
"""

from stretto.bench.presets import transformers, unets, vaes_and_text_encoders
from stretto.bench.presets.preset import PART_ROLES, Part, Preset, Shape

__all__ = ["PART_ROLES", "PRESETS", "Part", "Preset", "Shape"]

PRESETS = unets.PRESETS | transformers.PRESETS | vaes_and_text_encoders.PRESETS
