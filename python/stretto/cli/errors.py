"""How a command fails: with one line and an exit status."""

import os
import re
import sys
from collections.abc import Callable

FAILED = 1
BAD_USAGE = 2
INTERRUPTED = 130
WARNING = "warning: "
_LONGEST_MESSAGE = 500
_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*m")
# The modules that each extra brings.
_EXTRAS = {
    "diffusers": "PIL accelerate av diffusers filelock ftfy huggingface_hub peft psutil safetensors tabulate "
    "tokenizers transformers",
    "bench": "matplotlib mpi4py nncf onnx onnxruntime onnxscript openvino torchao",
    "ray": "ray",
}


class CommandError(Exception):
    """A failure whose message is complete as it stands."""


class UsageError(CommandError):
    """Arguments that are each valid, but not together or not on this machine."""


def printable(text: str) -> str:
    """`text` on one line, without the control characters that a terminal would obey."""
    text = " ".join(_COLOUR_CODE.sub("", text).split())
    return "".join(c if c.isprintable() else "?" for c in text)


def one_line(error: BaseException) -> str:
    text = printable(str(error) if isinstance(error, CommandError) else f"{type(error).__name__}: {error}")
    return text if len(text) <= _LONGEST_MESSAGE else text[:_LONGEST_MESSAGE] + "..."


def warn(text: str) -> None:
    print(WARNING + printable(text), file=sys.stderr)


def debugging() -> bool:
    return os.environ.get("STRETTO_LOG", "").lower() == "debug"


def describe_missing(module: str) -> str:
    extra = next((extra for extra, modules in _EXTRAS.items() if module in modules.split()), None)
    return f"{module} is not installed" + (f"; pip install 'stretto[{extra}]'" if extra else "")


def _flush_output() -> None:
    """Left to the exit, a failure would be reported as an ignored exception."""
    try:
        print(end="", flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # the exit flushes again
        raise


def exit_status(program: str, command: Callable[[], None]) -> int:
    """Runs `command`, and reports whatever it raises."""
    try:
        try:
            command()
        finally:
            _flush_output()
    except KeyboardInterrupt:
        print(f"\n{program}: interrupted", file=sys.stderr)
        return INTERRUPTED
    except Exception as error:
        if debugging():
            raise
        if isinstance(error, ModuleNotFoundError) and error.name:
            message = describe_missing(error.name)
        else:
            message = one_line(error)
        print(f"{program}: error: {message}", file=sys.stderr)
        return BAD_USAGE if isinstance(error, UsageError) else FAILED
    return 0
