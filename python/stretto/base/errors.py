"""The exceptions that Stretto defines."""


class FallbackError(RuntimeError):
    """A module compiled with `strict=True` would have left some of its work to PyTorch."""


class PlatformError(RuntimeError):
    """The platform or the device that this process was told to use cannot be used."""


class CommandError(Exception):
    """A failure whose message is complete as it stands."""


class UsageError(CommandError):
    """Arguments that are each valid, but not together or not on this machine."""
