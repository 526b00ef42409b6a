import ctypes
import os

import pytest

from paddle_qb.kernels import toolchain
from paddle_qb.kernels.abi import Library
from tests.single_card.cuda import emulated


@pytest.fixture(scope="session")
def nvcc():
    if not (nvcc := toolchain.find_nvcc()):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("no nvcc was found")
    return nvcc


@pytest.fixture(scope="session")
def emulator(tmp_path_factory):
    return emulated.build_emulator(tmp_path_factory.mktemp("emulator"))


@pytest.fixture(scope="session")
def library_path(emulator, tmp_path_factory):
    return emulated.build_library(tmp_path_factory.mktemp("cuda") / "emulated.so", emulator)


@pytest.fixture
def library(library_path):
    return Library(library_path)


@pytest.fixture
def gpu(library_path):
    """Whatever a test changes or adds up here is put back after it."""
    gpu = emulated.Gpu.of(library_path)
    before = bytes(gpu)
    gpu.launches = gpu.most_shared = gpu.global_atomics = 0
    yield gpu
    ctypes.memmove(ctypes.addressof(gpu), before, len(before))
