"""The form in which an architecture is described to the benchmark."""

from collections.abc import Callable, Mapping
from dataclasses import astuple, dataclass
from typing import TYPE_CHECKING, Any

from stretto.loading.architectures import PIXELS_PER_LATENT

if TYPE_CHECKING:
    from stretto.bench.presets.source import Source

# A part is named as pipelines name that component. The value says what one call of it is.
PART_ROLES = {
    "unet": "step",
    "transformer": "step",
    "controlnet": "step",
    "vae": "decode",
    "adapter": "encode",
    "text_encoder": "encode",
}
# A causal video VAE makes one frame of the first latent, and this many of each further one.
FRAMES_PER_LATENT = 4


@dataclass(frozen=True)
class Shape:
    """How much work a call is. Sizes are the picture's, in pixels. None where a model has no such measure."""

    width: int | None = None
    height: int | None = None
    frames: int | None = None
    batch: int = 1
    depth: int | None = None

    @property
    def label(self) -> str:
        return "x".join(str(value) for value in astuple(self) if value is not None)

    @property
    def latent(self) -> tuple[int, int]:
        assert self.height and self.width
        return self.height // PIXELS_PER_LATENT, self.width // PIXELS_PER_LATENT

    @property
    def causal_latent(self) -> tuple[int, int, int]:
        assert self.frames
        return (self.frames - 1) // FRAMES_PER_LATENT + 1, *self.latent


def forward(model: Any, **inputs: Any) -> Any:
    return model(**inputs, return_dict=False)[0]


@dataclass(frozen=True)
class Part:
    """One timed module."""

    kind: str  # the class, as "library.Name"
    config: Callable[[Any], dict[str, Any]]  # its departures from the class's defaults, at a depth
    inputs: Callable[[Any, "Source"], dict[str, Any]]  # its arrays at a shape
    call: Callable[..., Any] = forward  # from the module and those, by name, to one tensor
    equip: Callable[[Any], None] | None = None  # adds what the constructor does not


@dataclass(frozen=True)
class Preset:
    parts: Mapping[str, Part]
    shape: Shape
    full_depth: int | None = None
    size_multiple: int = 16
    is_causal: bool = False  # its frames come in fours, after the first
    trace_is_resizable: bool = False  # a trace at one size holds at every other
    dtype: str = "float32"  # in which it is loaded by default
