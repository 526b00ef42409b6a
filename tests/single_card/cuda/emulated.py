"""Builds the real CUDA source against emulator/, as a library that runs in CPU memory."""

import ctypes
from pathlib import Path

from paddle_qb.kernels import abi
from tests.support import builds

SOURCES = Path(abi.__file__).with_name("csrc")
EMULATOR = Path(__file__).with_name("emulator")
# Fibers switch stacks with a long jump, which a shadow stack would take for an attack.
COMPILE = ["g++", "-std=c++17", "-fPIC", "-fcf-protection=none", "-fvisibility=hidden"]
WARNINGS = ["-Wall", "-Wextra", "-Werror", "-Wno-unknown-pragmas"]


class Gpu(ctypes.Structure):
    """The emulated machine's limits and what it has seen: Gpu in emulator/runtime.cpp."""

    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in (
            *("multiprocessors", "thread_limit", "shared_limit", "current_device", "last_error"),
            *("calls_until_failure", "launches", "launch_device", "launch_stream"),
            *("most_shared", "global_atomics"),
        )
    )

    @classmethod
    def of(cls, library_path):
        return cls.in_dll(ctypes.CDLL(str(library_path)), "emulated_gpu")


def build_emulator(folder):
    """Never with a sanitizer: only the CUDA source is to be judged."""
    objects = {source: folder / f"{source.stem}.o" for source in sorted(EMULATOR.glob("*.cpp"))}
    for source, output in objects.items():
        builds.run([*COMPILE, *WARNINGS, "-O2", "-c", source, "-o", output])
    return list(objects.values())


def build_library(output, emulator, *, sources=SOURCES, sanitizer=None, architecture=90):
    command = [*COMPILE, *WARNINGS, "-shared", "-ffp-contract=off", "-fno-strict-aliasing"]
    command += [f"-I{EMULATOR}", f"-D__CUDA_ARCH__={architecture}0", "-O1"]
    if sanitizer:
        command += [f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all", "-g1"]
    command += [*emulator, "-x", "c++", *sorted((sources / "cuda").glob("*.cu")), "-o", output]
    builds.run(command)
    return output
