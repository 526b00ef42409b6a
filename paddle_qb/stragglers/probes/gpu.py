"""The GPU's clock and why it is held down, through NVML if `nvidia-ml-py` is installed."""

import math
import os
from typing import Any

UNKNOWN = math.nan, math.nan


class GpuProbe:
    """`device` is Paddle's name for it, like "gpu:3". Without NVML, every reading is NaN."""

    def __init__(self, device: str) -> None:
        self._nvml: Any = None
        kind, _, index = device.partition(":")
        if kind != "gpu":
            return
        try:
            import pynvml
        except ImportError:
            return
        try:
            pynvml.nvmlInit()
            self._handle = _handle(pynvml, int(index or 0))
        except (pynvml.NVMLError, IndexError):
            return
        self._nvml = pynvml

    def read(self) -> tuple[float, float]:
        """MHz, and the bit mask of throttle reasons."""
        if (nvml := self._nvml) is None:
            return UNKNOWN
        try:
            clock = nvml.nvmlDeviceGetClockInfo(self._handle, nvml.NVML_CLOCK_SM)
            return clock, nvml.nvmlDeviceGetCurrentClocksThrottleReasons(self._handle)
        except nvml.NVMLError:
            return UNKNOWN


def _handle(nvml: Any, index: int) -> Any:
    """NVML numbers all of the host's GPUs, and CUDA only the visible ones."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    name = visible.split(",")[index].strip() if visible else str(index)
    if name.isdigit():
        return nvml.nvmlDeviceGetHandleByIndex(int(name))
    return nvml.nvmlDeviceGetHandleByUUID(name)
