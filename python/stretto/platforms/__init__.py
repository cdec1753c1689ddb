"""Which hardware this is, and which device is this process's. `stretto.current_platform` is the way in.

Importing this package imports no torch and probes nothing.
"""

from stretto._core import usable_cores
from stretto.base.errors import PlatformError
from stretto.platforms.diagnosis import diagnose
from stretto.platforms.interface import Device, Platform, Problem, Status
from stretto.platforms.managers import DeviceManager
from stretto.platforms.streams import CpuEvent, CpuStream

__all__ = [
    "CpuEvent",
    "CpuStream",
    "Device",
    "DeviceManager",
    "Platform",
    "PlatformError",
    "Problem",
    "Status",
    "diagnose",
    "usable_cores",
]
