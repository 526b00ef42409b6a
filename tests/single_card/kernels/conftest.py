import paddle
import pytest

from paddle_qb.kernels import fallback, toolchain
from paddle_qb.kernels.abi import INSTRUCTION_SETS, Library


@pytest.fixture(scope="session")
def library():
    """The installed CPU library. Without it these tests fail: a skip would hide a broken build."""
    return Library(toolchain.library_path("cpu"))


@pytest.fixture(params=INSTRUCTION_SETS)
def instruction_set(request, library):
    if request.param not in library.instruction_sets():
        pytest.skip(f"this processor has no {request.param}")
    return INSTRUCTION_SETS[request.param]


@pytest.fixture(params=["native", "plain"])
def either_path(request, monkeypatch):
    """Forces each path in turn, on the default device: a GPU where there is one."""
    monkeypatch.setenv("PADDLE_QB_KERNEL", request.param)


@pytest.fixture
def first_use(monkeypatch):
    """The CPU, where no kernel has been proved yet and none is forced."""
    monkeypatch.delenv("PADDLE_QB_KERNEL", raising=False)
    monkeypatch.setattr(fallback, "_faults", {})
    before = paddle.get_device()
    yield paddle.set_device("cpu")
    paddle.set_device(before)
