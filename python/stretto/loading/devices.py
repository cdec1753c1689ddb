"""The device that a model is loaded onto."""

import torch

from stretto.base.errors import UsageError
from stretto.base.messages import one_line
from stretto.platforms import selection, usable_cores


def choose_device(name: str | None) -> torch.device:
    """The device of that name, or else the platform's. Also keeps PyTorch's threads within any quota."""
    torch.set_num_threads(min(torch.get_num_threads(), usable_cores()))
    if name is None:
        manager = selection.current().platform.device_manager
        manager.set_device(device := manager.get_devices()[0])
        return device
    kind = name.partition(":")[0]
    try:
        if kind != "cpu" and kind == selection.current().platform.device_type:
            manager = selection.current().platform.device_manager
            manager.set_device(name)  # which imports the extension that makes the type known to PyTorch
            return manager.get_devices()[0] if name == kind else torch.device(name)
        device = torch.device(name)
        torch.zeros(1, device=device).item()
    except Exception as error:
        raise UsageError(
            f"argument --device: must be a device that PyTorch can use here; got {name!r} ({one_line(error)})"
        ) from error
    return device
