"""The ways in which capture gives up. None reaches the user."""


class GraphBreak(BaseException):
    """This `forward` has to run in Python; its children can still be compiled. The message says why.

    Not an `Exception`, so that a handler in the code being recorded lets it through.
    """


class ReplayFailed(Exception):
    """An operator raised during a replay, which has left no trace. PyTorch may still manage the call."""


class Unsupported(Exception):
    """This operation has no equal in the IR, so it becomes an opaque node. The message says why."""


def describe_error(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"
