"""The CUDA source of the end of a step, on the emulator, against the CPU library."""

import pytest

from paddle_qb.kernels import toolchain
from paddle_qb.kernels.abi import KernelError, Library
from tests.support.update_cases import Update, UpdateCase, all_cases, assert_same_bits, routing_of

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("case", list(all_cases()), ids=repr)
def test_it_gives_the_cpus_bits(library, gpu, case):
    gpu.thread_limit = 64 if case.layers > 2 else 1024
    on_cpu = Library(toolchain.library_path("cpu"))
    assert_same_bits(Update(library, case)().results(), Update(on_cpu, case)().results())


def test_92_layers_take_three_launches_on_the_given_device_and_stream(library, gpu):
    gpu.thread_limit = 32
    update = Update(library, UpdateCase(routing_of(4, 1), layers=92))
    update.args.device = 1
    update()
    assert (gpu.launches, gpu.launch_device, gpu.current_device) == (3, 1, 0)


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [("experts", 4097, "experts"), ("fine_bins", 7, "method"), ("summary", None, "needs")],
)
def test_wrong_arguments_launch_nothing(library, gpu, field, value, cause):
    update = Update(library, UpdateCase(routing_of(4, 1)))
    setattr(update.args, field, value)
    with pytest.raises(KernelError, match=cause):
        update()
    assert gpu.launches == 0
