"""How a command fails: with one line and an exit status."""

import os
import sys
from collections.abc import Callable

from stretto.base.errors import UsageError
from stretto.base.messages import debugging, describe_missing, one_line

FAILED = 1
BAD_USAGE = 2
INTERRUPTED = 130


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
