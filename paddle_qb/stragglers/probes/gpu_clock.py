"""The clock of this rank's GPU, and why it is throttled."""

import contextlib
import math
import os
from typing import Any

from paddle_qb.log import warn_on_error


class GpuProbe:
    """Asks NVML, if `nvidia-ml-py` is installed. `device` is Paddle's name, like "gpu:3"."""

    def __init__(self, device: str) -> None:
        self._nvml: Any = None
        kind, _, index = device.partition(":")
        if kind != "gpu":
            return
        with warn_on_error("reading the GPU's clock"), contextlib.suppress(ImportError):
            import pynvml

            pynvml.nvmlInit()
            # NVML numbers all of the host's GPUs, and CUDA only the visible ones.
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            name = visible.split(",")[int(index or 0)].strip() if visible else index or "0"
            if name.isdigit():
                self._handle = pynvml.nvmlDeviceGetHandleByIndex(int(name))
            else:
                self._handle = pynvml.nvmlDeviceGetHandleByUUID(name)
            self._nvml = pynvml

    def read(self) -> tuple[float, float]:
        """MHz, and the bit mask of the reasons why the clock is held down; NaN if unknown."""
        clock = math.nan
        if nvml := self._nvml:
            with warn_on_error("reading the GPU's clock"):
                clock = nvml.nvmlDeviceGetClockInfo(self._handle, nvml.NVML_CLOCK_SM)
                # An old package or driver lacks the first, and CUDA 14 is to drop the second.
                with contextlib.suppress(AttributeError, nvml.NVMLError):
                    return clock, nvml.nvmlDeviceGetCurrentClocksEventReasons(self._handle)
                return clock, nvml.nvmlDeviceGetCurrentClocksThrottleReasons(self._handle)
        return clock, math.nan
