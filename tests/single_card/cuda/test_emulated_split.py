"""The CUDA source of the split, on the emulator, against the rule in Python."""

import paddle
import pytest

from paddle_qb.kernels import fallback, native, split
from paddle_qb.kernels.abi import KernelError
from tests.support import split_cases
from tests.support.split_cases import SplitCall, SplitCase, check_split

pytestmark = pytest.mark.slow

STREAM = 0x1230


@pytest.mark.parametrize("case", list(split_cases.small_cases()), ids=repr)
def test_whole_blocks_give_the_rules_integers(library, case):
    check_split(library, case)


def test_random_cases_give_the_rules_integers(library, gpu):
    for case in split_cases.random_cases(60):
        gpu.thread_limit = 32 * (1 + case.seed % 3)
        check_split(library, case)


def test_a_real_size_gives_the_rules_integers(library, gpu):
    gpu.thread_limit = 128
    check_split(library, SplitCase(256, 64, 2, 8, choices=2000))
    assert 16_000 < gpu.most_shared <= 48 << 10, "the search has its network in shared memory"


def test_it_takes_three_launches_on_the_given_device_and_stream(library, gpu):
    gpu.thread_limit = 32
    SplitCall(library, SplitCase(8, 4, 1), 0, device=1, stream=STREAM).count().assign()
    assert (gpu.launches, gpu.global_atomics) == (3, 0)
    assert (gpu.launch_device, gpu.launch_stream, gpu.current_device) == (1, STREAM, 0)


def test_wrong_arguments_launch_nothing(library, gpu):
    with pytest.raises(KernelError, match="one of those ranks"):
        SplitCall(library, SplitCase(8, 4, 1), 0, rank=4).assign()
    assert gpu.launches == 0


@pytest.mark.skipif(paddle.is_compiled_with_cuda(), reason="here the real GPU is tested")
def test_through_paddle_it_is_self_tested_and_then_reads_nothing_back(library, gpu, monkeypatch):
    class OnGpu(split._Native):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self._gpu = 1

    monkeypatch.setenv("PADDLE_QB_KERNEL", "native")
    monkeypatch.setattr(fallback, "_faults", {})
    monkeypatch.setattr(native, "library_for", lambda place: library)
    monkeypatch.setattr(split, "_Native", OnGpu)
    monkeypatch.setattr(split, "current_stream", lambda device: STREAM + device)
    gpu.thread_limit = 64
    slots, ids, counts = (case := SplitCase(12, 6, 2, 4)).inputs
    prepared, own, gathered = split.Split(slots, 12, 2, 4), *map(paddle.to_tensor, (ids[2], counts))
    assert gpu.launches == 6, "the first-use check takes both kernels that solve"
    with monkeypatch.context() as patch:
        patch.setattr(paddle.Tensor, "numpy", None)
        got = prepared(own, lambda _: gathered)
    assert got.tolist() == case.expected(2).tolist()
    assert (gpu.launches, gpu.launch_device, gpu.launch_stream) == (9, 1, STREAM + 1)
