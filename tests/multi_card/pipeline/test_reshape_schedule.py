"""A reshaped schedule in Paddle's PipelineParallel, on two real stages."""

import functools
import threading

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import SharedLayerDesc
from paddle.distributed.fleet.meta_parallel.pp_utils import utils as engine_utils

from paddle_qb.stragglers.pipeline import Kind
from paddle_qb.stragglers.plan.schedule import predict
from paddle_qb.stragglers.remedies import reshape_schedule, scheduling, transfers
from tests.support import staged_model as staged
from tests.support.ranks import from_every_rank

COUNT = 6
SLOW_LINK = {"forward": [1, 1], "backward": [2, 2], "link_delays": [2.5], "max_in_flight": 4}


@pytest.fixture(autouse=True)
def _short_search(monkeypatch):
    monkeypatch.setattr("paddle_qb.stragglers.plan.reshape._BUDGET", 2000)


def sgd(model):
    return fleet.distributed_optimizer(paddle.optimizer.SGD(1.0, parameters=model.parameters()))


def train(model, steps=2):
    optimizer = sgd(model)
    batches = (staged.batch(step, range(COUNT)) for step in range(steps))
    return [float(model.train_batch(batch, optimizer)) for batch in batches]


def assert_trains_as_1f1b(build, **settings):
    usual, reshaped = build(), build()
    schedule = reshape_schedule(reshaped, **(SLOW_LINK | settings))
    assert train(reshaped) == train(usual)
    np.testing.assert_equal(staged.weights_of(reshaped), staged.weights_of(usual))
    return schedule


def watch_passes(model):
    word = []
    for index in range(COUNT):
        model.forward_hooks.register_hook(index, lambda _: word.append("F"))
        model.backward_hooks.register_hook(index, lambda _: word.append("B"))
    return word


def test_it_follows_the_plan_and_gives_one_process_gradients(strategy):
    model = staged.pipeline_of(staged.blocks(), strategy, COUNT)
    schedule = reshape_schedule(model, **SLOW_LINK)
    word = watch_passes(model)
    loss, weights = staged.after_one_plain_step(COUNT)
    assert train(model, steps=1) == pytest.approx([loss])
    staged.assert_same_weights(model._layers, weights)
    assert schedule.warm_ups == [3, 0]
    assert from_every_rank("".join(word)) == schedule.passes
    assert model.get_static_scheduler().startswith(["f0;f1;f2;f3;b0", "f0;b0"][model.stage_id])


@pytest.mark.parametrize("overlap", [True, False])
@pytest.mark.parametrize("max_in_flight", [1, COUNT])
def test_weights_equal_1f1b_bit_for_bit(strategy, overlap, max_in_flight):
    assert_trains_as_1f1b(
        lambda: staged.pipeline_of(staged.blocks(), strategy, COUNT),
        overlap=overlap,
        max_in_flight=max_in_flight,
    )


def test_blocking_transfers_in_an_order_that_the_engine_never_takes(strategy, monkeypatch):
    def all_forwards_first(times, count, **_):
        first = [Kind.FORWARD, Kind.FORWARD_SEND] * count
        first += [Kind.BACKWARD_RECV] * count + [Kind.BACKWARD] * count
        last = [Kind.FORWARD_RECV] * count + [Kind.FORWARD, Kind.BACKWARD] * count
        return predict((first, last + [Kind.BACKWARD_SEND] * count), times, overlap=False)

    monkeypatch.setattr(scheduling, "plan_schedule", all_forwards_first)
    schedule = assert_trains_as_1f1b(
        lambda: staged.pipeline_of(staged.blocks(), strategy, COUNT), overlap=False
    )
    assert schedule.warm_ups == [COUNT - 1, 0]


@pytest.mark.parametrize("container", ["tuple", "dict"])
def test_stages_may_pass_several_tensors(strategy, container):
    if container == "dict" and not hasattr(engine_utils, "dict_to_tuple_helper"):
        pytest.skip("this Paddle passes no dicts")

    def spread(hidden):
        parts = (hidden * 1, (hidden > 0).astype("float32").detach(), hidden * hidden)
        return parts if container == "tuple" else dict(zip("abc", parts, strict=True))

    def join(parts):
        hidden, mask, square = parts if container == "tuple" else map(parts.get, "abc")
        return hidden + 0.1 * mask * square

    def build():
        first, second, *_ = staged.blocks()
        return staged.pipeline_of([first, spread, join, second], strategy, COUNT)

    assert_trains_as_1f1b(build)


def test_shared_weights_still_get_both_stages_gradients(strategy):
    def build():
        tied = functools.partial(SharedLayerDesc, "tied", staged.Block, None, "experts", 9)
        return staged.pipeline_of([tied(), *staged.blocks(), tied()], strategy, COUNT)

    assert_trains_as_1f1b(build)


def test_passes_go_on_while_a_transfer_is_held_up(strategy, monkeypatch):
    """The second activations leave only once the fourth forward pass has begun."""
    if dist.get_backend() != "GLOO":
        pytest.skip("NCCL's transfers cannot be held up from Python")
    model = staged.pipeline_of(staged.blocks(), strategy, COUNT)
    reshape_schedule(model, **SLOW_LINK)
    fourth_began, held, send = threading.Event(), [], dist.isend

    def held_up(*arguments):
        if model.stage_id == 0 and threading.current_thread() is not threading.main_thread():
            held.append(fourth_began.wait(timeout=20))
        return send(*arguments)

    monkeypatch.setattr(dist, "isend", held_up)
    model.forward_hooks.register_hook(3, lambda _: fourth_began.set())
    train(model, steps=1)
    assert from_every_rank(held)[0] == [True] * (COUNT - 1)


@pytest.mark.parametrize(("overlap", "would_hang"), [(None, False), (True, True)])
def test_on_nccl_a_stage_may_by_default_wait_for_its_whole_device(
    strategy, monkeypatch, overlap, would_hang
):
    """That wait never ends if a posted receive needs this stage's next send."""
    channels = transfers.open_channels(fleet.get_hybrid_communicate_group())
    model = staged.pipeline_of(staged.blocks(), strategy, COUNT)
    with monkeypatch.context() as patch:
        patch.setattr(dist, "get_backend", lambda *_: "NCCL")
        reshape_schedule(model, **SLOW_LINK | ({"overlap": overlap} if overlap else {}))
    posted = []
    for index in range(COUNT):
        model.forward_hooks.register_hook(
            index, lambda _: posted.append(any(one.pending for one in channels.values()))
        )
    train(model, steps=1)
    assert (len(posted), any(posted)) == (COUNT, would_hang)


def test_rank_0_figures_hold_for_all(strategy):
    model = staged.pipeline_of(staged.blocks(), strategy, COUNT)
    schedule = reshape_schedule(model, **SLOW_LINK | {"max_in_flight": 3 + dist.get_rank()})
    assert schedule.in_flight[0] == 3


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"forward": [1]}, "1 times for 2 stages"),
        ({"link_delays": [float("nan")]}, "link_delays"),
        ({"max_in_flight": 0}, "max_in_flight"),
    ],
)
def test_bad_figures_raise_on_every_rank(strategy, settings, cause):
    model = staged.pipeline_of(staged.blocks(), strategy, COUNT)
    with pytest.raises(ValueError, match=cause):
        reshape_schedule(model, **SLOW_LINK | (settings if dist.get_rank() == 0 else {}))


def test_another_count_of_micro_batches_is_refused(strategy):
    model = staged.pipeline_of(staged.blocks(), strategy, COUNT)
    with pytest.raises(ValueError, match="not a PipelineLayer"):
        reshape_schedule(model._layers, **SLOW_LINK)
    reshape_schedule(model, **SLOW_LINK)
    model.accumulate_steps = 3
    with pytest.raises(ValueError, match="call reshape_schedule again"):
        train(model)
