"""The callback and its probes, in one process."""

import copy
import gc
import pickle
import sys
import time
import types

import numpy as np
import paddle
import pytest

import paddle_qb as qb
from paddle_qb import _compat
from paddle_qb.stragglers import Cause, diagnose
from paddle_qb.stragglers.detect.monitor import Monitor
from paddle_qb.stragglers.files.straggler_log import StragglerLog
from paddle_qb.stragglers.probes import recorder, sdc
from paddle_qb.stragglers.probes.gpu_clock import GpuProbe
from paddle_qb.stragglers.probes.stopwatch import CpuClock, EventClock, Stopwatch, device_clock
from tests.support.controlled_clock import controlled_clock
from tests.support.sleeping_model import SleepingModel, collect_for, no_chance_collections, train


def test_it_warns_once_and_tells_its_listeners(our_warnings):
    callback, told = qb.StragglerCallback(every=4), []
    callback.subscribe(lambda step, diagnosis: told.append((step, bool(diagnosis.findings))))
    with controlled_clock() as clock:
        model = SleepingModel(sleep=clock.sleep)
        train(model, callback, 33, lambda step: clock.sleep(0.15 * (step > 18)))
    assert [step for step, _ in told] == list(range(5, 34, 4))
    assert told[-1] == (33, True)
    assert callback.diagnosis.findings[-1].cause is Cause.DATA_LOADING
    assert sum("data loading" in warning for warning in our_warnings()) == 1


def test_each_micro_batch_has_its_loading_and_a_pause_is_kept_apart(tmp_path):
    model, callback = SleepingModel(0), qb.StragglerCallback(log_dir=tmp_path)
    for step in range(100, 104):
        for _ in range(2):
            time.sleep(0.005)
            model(paddle.ones([2, 8])).backward()
        collect_for(0.005)
        callback.step(model, step=step, tokens=paddle.to_tensor(4))
    callback.close()
    timings = diagnose(tmp_path).timings
    assert timings.steps.tolist() == [101, 102, 103]
    assert (timings.data[1:] >= 0.01).all() and (timings.gc >= 0.005).all()
    assert (timings.seconds > timings.data + timings.gc).all()
    assert timings.tokens.tolist() == [[4]] * 3


def test_tokens_and_expert_load_are_read_only_at_a_gather(tmp_path):
    model, balancing = qb.Balancer(4, 1), qb.QuantileBalancingCallback()
    model.frozen = True
    options = {"balancing": balancing, "local_experts": [2, 3], "every": 3}
    callback = qb.StragglerCallback(log_dir=tmp_path, **options)
    for _ in range(4):
        model(paddle.nn.functional.one_hot(paddle.to_tensor([0, 1, 3, 3, 2]), 4))
        stats = balancing.step(model)
        gathered = callback.step(model) is not None
        assert ("load" in vars(stats)) == gathered
    callback.close()
    timings = diagnose(tmp_path).timings
    assert (timings.tokens.tolist(), timings.expert_load.tolist()) == ([[5]] * 3, [[3]] * 3)


def test_it_changes_no_weight_and_leaves_nothing_behind():
    before = list(gc.callbacks), dict(vars(paddle.base.core.ProcessGroup))
    watched, plain = SleepingModel(0), SleepingModel(0)
    train(watched, qb.StragglerCallback(check_every=2), 5, lambda _: copy.deepcopy(watched))
    optimizer = paddle.optimizer.SGD(0.01, parameters=plain.parameters())
    for _ in range(5):
        plain(paddle.ones([2, 8])).backward()
        optimizer.step()
        optimizer.clear_grad()
    assert sdc.checksum(watched.parameters()) == sdc.checksum(plain.parameters())
    assert (gc.callbacks, dict(vars(paddle.base.core.ProcessGroup))) == before
    assert not any(layer._forward_pre_hooks for layer in watched.sublayers(include_self=True))


def test_an_evaluation_past_the_wrapper_is_hooked_only_on_request():
    inner, callback = SleepingModel(0), qb.StragglerCallback()
    model, batch = paddle.nn.Sequential(inner), paddle.ones([2, 8])
    for _ in range(2):
        model(batch).backward()
        callback.step(model)
    assert not any(layer._forward_pre_hooks for layer in model.sublayers())
    stopwatch = callback.progress.stopwatch
    callback.progress.tick_in_evaluation()
    before = stopwatch.ticks
    inner(batch)
    callback.close()
    assert stopwatch.ticks == before + 1
    assert not any(layer._forward_pre_hooks for layer in model.sublayers())


def fail(*_):
    raise SystemError("broken")


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (CpuClock, "now"),
        (CpuClock, "intervals"),
        (paddle.nn.Layer, "register_forward_pre_hook"),
        (paddle.Tensor, "register_hook"),
        (_compat, "after_this_backward"),
        (_compat, "communication_methods"),
        (sdc, "checksum"),
        (sdc, "computes_right"),
        (sdc, "reduces_right"),
        (StragglerLog, "write"),
        (StragglerLog, "close"),
        (Monitor, "update"),
    ],
    ids=lambda value: getattr(value, "__name__", value).rpartition(".")[2],
)
def test_no_failing_probe_stops_training(owner, name, monkeypatch, our_warnings, tmp_path):
    monkeypatch.setattr(owner, name, fail)
    callback = qb.StragglerCallback(every=1, check_every=2, log_dir=tmp_path)
    assert train(SleepingModel(0), callback, 5).findings == ()
    (warning,) = our_warnings()
    assert warning.startswith("Training goes on without") and "SystemError: broken" in warning


def test_tokens_and_experts_that_cannot_be_counted_are_unknown(tmp_path, our_warnings):
    model, balancing = qb.Balancer(4, 1), qb.QuantileBalancingCallback()
    model.frozen = True
    callback = qb.StragglerCallback(log_dir=tmp_path, balancing=balancing, local_experts=[4])
    for _ in range(3):
        model(paddle.eye(4))
        balancing.step(model)
        callback.step(paddle.nn.Identity(), tokens=paddle.ones([2]))  # shows no router
    callback.close()
    timings = diagnose(tmp_path).timings
    assert (timings.tokens, timings.expert_load, len(timings.steps)) == (None, None, 2)
    assert ["tokens" in one for one in our_warnings()] == [True, False]


@pytest.mark.parametrize("start", ["on_train_begin", "step"])
def test_an_expert_that_the_model_lacks_is_refused_at_the_start(start):
    balancing = qb.QuantileBalancingCallback()
    callback = qb.StragglerCallback(balancing=balancing, local_experts=np.array([3, 4]))
    with pytest.raises(ValueError, match=r"local_experts must lie in \[0, 4\) for Balancer"):
        getattr(callback, start)(model=qb.Balancer(4, 1))
    assert callback.progress is None


@pytest.fixture
def stride_kernels_off():
    paddle.set_flags({"FLAGS_use_stride_kernel": False})
    yield
    paddle.set_flags({"FLAGS_use_stride_kernel": True})


def test_weights_are_checked_without_stride_kernels_too(request, our_warnings):
    arrays = (np.arange(250, 256).astype(dtype) for dtype in ("uint16", "float16", "float32"))
    tensors = [*map(paddle.to_tensor, arrays), paddle.to_tensor(-1.5)]
    with_views = sdc.checksum(tensors)
    request.getfixturevalue("stride_kernels_off")
    assert sdc.checksum(tensors) == with_views
    assert train(SleepingModel(0), qb.StragglerCallback(check_every=2), 5).findings == ()
    assert our_warnings() == []


def test_a_watched_model_pickles_and_the_pickle_holds_no_probe():
    model, pickles = SleepingModel(0), []
    train(model, qb.StragglerCallback(), 4, lambda _: pickles.append(pickle.dumps(model)))
    assert not any(b"paddle_qb" in one for one in pickles)
    unwatched, *watched = (pickle.loads(one) for one in pickles)
    for copied in watched:
        copied.set_state_dict(unwatched.state_dict())
        assert copied(paddle.ones([2, 8])).item() == unwatched(paddle.ones([2, 8])).item()


@pytest.mark.parametrize(
    "option",
    [{"every": 0}, {"check_every": 2.5}]
    + [{"local_experts": ids} for ids in ([-1], [1.5], 3, "01", iter([0]))],
)
def test_a_bad_setting_is_refused(option):
    with pytest.raises(ValueError, match=f"^{next(iter(option))} must be"):
        qb.StragglerCallback(**option)


@pytest.mark.parametrize("dtype", [np.uint16, np.float16, np.float32, np.float64])
def test_every_bit_changes_the_checksum(dtype, monkeypatch):
    monkeypatch.setattr(sdc, "_ELEMENTS_AT_ONCE", 4)
    values = np.arange(1, 7).astype(dtype).reshape(2, 3)
    checksums = {sdc.checksum([paddle.to_tensor(values)])}
    for bit in range(8 * values.itemsize):
        flipped = values.copy()
        flipped.view(np.uint8)[1, -values.itemsize + bit // 8] ^= 1 << bit % 8
        checksums.add(sdc.checksum([paddle.to_tensor(flipped)]))
    assert len(checksums) == 1 + 8 * values.itemsize


def test_experts_are_left_out_of_the_replicated_weights():
    model = SleepingModel()
    model.last.weight.no_sync = True
    before = sdc.replica_checksums(model, {})
    model.last.weight.set_value(model.last.weight + 1)
    assert sdc.replica_checksums(model, {}) == before


class FakeEvent:
    """Stands in for a CUDA event, on a stream that takes 2 ms from one to the next."""

    made = recorded = waited_for = 0

    def __init__(self):
        type(self).made += 1

    def record(self):
        self.milliseconds = type(self).recorded = self.recorded + 2

    def synchronize(self):
        type(self).waited_for += 1

    def elapsed_time(self, end):
        return end.milliseconds - self.milliseconds


def use_events(monkeypatch, **methods):
    event = type("Event", (FakeEvent,), methods)
    monkeypatch.setattr(paddle, "get_device", lambda: "gpu:0")
    monkeypatch.setattr(paddle.device, "Event", lambda enable_timing: event())
    return event


def test_events_are_reused_and_waited_for_only_at_a_gather(monkeypatch):
    event = use_events(monkeypatch)
    assert isinstance(device_clock(), EventClock)
    stopwatch = Stopwatch()
    made = []
    with no_chance_collections():
        for _ in range(3):
            event.waited_for = 0
            stopwatch.switch("forward")
            stopwatch.end_step()
            assert event.waited_for == 0
            assert stopwatch.take_steps() == [{"data": 0.002, "forward": 0.002}]
            made.append(event.made)
    stopwatch.close()
    assert made[1:] == made[:-1]


def test_events_that_do_not_work_give_way_to_the_host_clock(monkeypatch, our_warnings):
    use_events(monkeypatch, elapsed_time=lambda *_: 0)
    assert isinstance(device_clock(), CpuClock)
    assert "read zero" in our_warnings()[0]


def use_nvml(monkeypatch, **functions):
    nvml = types.SimpleNamespace(
        NVMLError=OSError,
        NVML_CLOCK_SM=1000,
        nvmlInit=lambda: None,
        nvmlDeviceGetHandleByIndex=lambda index: index,
        nvmlDeviceGetHandleByUUID={"GPU-b": 5}.get,
        nvmlDeviceGetClockInfo=lambda handle, kind: handle + kind,
        **{f"nvmlDeviceGetCurrentClocks{name}Reasons": one for name, one in functions.items()},
    )
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def not_in_this_driver(handle):
    raise OSError("function not found")


@pytest.mark.parametrize(("visible", "clock"), [("", 1001), ("4,6", 1006), ("GPU-a,GPU-b", 1005)])
def test_nvml_is_asked_about_the_visible_gpu(monkeypatch, visible, clock):
    use_nvml(monkeypatch, Event=lambda handle: 0x40)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert GpuProbe("gpu:1").read() == (clock, 0x40)


@pytest.mark.parametrize(
    ("functions", "reasons"),
    [
        ({"Throttle": lambda handle: 0x40}, 0x40),
        ({"Throttle": lambda handle: 0x40, "Event": not_in_this_driver}, 0x40),
        ({}, np.nan),
    ],
    ids=["old package", "old driver", "neither"],
)
def test_any_nvml_gives_the_clock_and_the_reasons_that_it_has(monkeypatch, functions, reasons):
    use_nvml(monkeypatch, **functions)
    np.testing.assert_equal(GpuProbe("gpu:0").read(), (1000, reasons))


def test_without_nvml_the_clock_is_unknown(monkeypatch):
    monkeypatch.setitem(sys.modules, "pynvml", None)
    assert np.isnan(GpuProbe("gpu:0").read()).all()


@pytest.mark.slow
def test_gathers_that_take_long_without_using_the_cpu_become_rare(monkeypatch):
    gather = recorder._gather_arrays
    monkeypatch.setattr(recorder, "_gather_arrays", lambda mine: time.sleep(0.2) or gather(mine))
    callback, steps = qb.StragglerCallback(), []
    callback.subscribe(lambda step, _: steps.append(step))
    train(SleepingModel(0.002), callback, 60)
    assert steps == [6, 11]
