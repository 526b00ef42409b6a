import contextlib
import gc
import pickle
import weakref

import numpy as np
import paddle
import pytest
from paddle.distributed.fleet.meta_parallel import get_rng_state_tracker
from paddle.distributed.fleet.utils import recompute

import paddle_qb as qb
from tests.single_card.packing.moe import Block, Moe, loads, random_routes, tokens
from tests.support.balancing import step

both_kinds = pytest.mark.parametrize("reentrant", [True, False])
# The same tokens with other routes, as two rollouts of one answer are: nothing but the order of
# the calls tells these micro-batches apart.
ROUTES = [random_routes(6, seed=seed) for seed in range(3)]


def forward(model, **options):
    hidden = tokens(6)
    for block in model.blocks:
        hidden = recompute(block, hidden, **options) if options else block(hidden)
    return hidden.square().sum()


def replaying(model, routes):
    return contextlib.nullcontext() if routes is None else qb.replay_routes(model, routes)


def assert_gradients_as_without_recompute(model, all_routes):
    """Micro-batch n has weight n + 1, so that swapped routes show."""
    plain = Moe()
    for n, routes in enumerate(all_routes):
        with replaying(plain, routes):
            (forward(plain) * (n + 1)).backward()
    np.testing.assert_allclose(model.gradients(), plain.gradients(), rtol=1e-4, atol=1e-4)


def assert_backward_is_refused(loss):
    refusal = pytest.raises((ValueError, OSError), match="nothing shows which forward pass")
    with paddle.set_grad_enabled(True), refusal:  # an error in there leaves Paddle with grad off
        loss.backward()


@both_kinds
@pytest.mark.parametrize("order", [[0, 1, 2], [2, 1, 0], [1, 2, 0]])
def test_backward_may_come_in_any_order_and_tokens_count_once(reentrant, order):
    model = Moe()
    with qb.replay_routes(model, ROUTES) as replay:
        losses = [forward(model, use_reentrant=reentrant) * (n + 1) for n in range(3)]
        for n in order:
            losses[n].backward()
    assert_gradients_as_without_recompute(model, ROUTES)
    assert replay.tokens.tolist() == [18, 18]
    np.testing.assert_array_equal(step(model).load, loads(paddle.concat(ROUTES).numpy()))


@both_kinds
def test_backward_after_the_block_among_passes_that_are_not_replayed(reentrant):
    model, losses = Moe(), []
    all_routes = [None, ROUTES[0], None, ROUTES[1]]
    for n, routes in enumerate(all_routes):
        with replaying(model, routes):
            losses.append(forward(model, use_reentrant=reentrant) * (n + 1))
    with qb.replay_routes(model, ROUTES[2]):
        paddle.add_n(losses).backward()
        with paddle.no_grad():
            forward(model)
    assert_gradients_as_without_recompute(model, all_routes)


@both_kinds
def test_an_interleaved_schedule(reentrant):
    """Each block is a virtual stage. F01 is the forward of chunk 0 on micro-batch 1."""
    model, inputs, outputs = Moe(), {}, {}
    with qb.replay_routes(model, ROUTES):
        for action in "F00 F01 F10 F11 B10 F02 B11 F12 B00 B01 B12 B02".split():  # noqa: SIM905
            chunk, n = int(action[1]), int(action[2])
            if action[0] == "F":
                hidden = inputs[chunk, n] = outputs[0, n].detach() if chunk else tokens(6)
                hidden.stop_gradient = False
                outputs[chunk, n] = recompute(model.blocks[chunk], hidden, use_reentrant=reentrant)
            elif chunk:
                (outputs[1, n].square().sum() * (n + 1)).backward()
            else:
                outputs[0, n].backward(inputs[1, n].grad)
    assert_gradients_as_without_recompute(model, ROUTES)


@pytest.mark.parametrize("outer_preserves", [True, False])
@pytest.mark.parametrize("inner_preserves", [True, False])
def test_nested_recompute(outer_preserves, inner_preserves):
    model = Moe()

    def whole(hidden):
        hidden = recompute(model.blocks[0], hidden, preserve_rng_state=inner_preserves)
        return model.blocks[1](hidden)

    with qb.replay_routes(model, ROUTES):
        outputs = [recompute(whole, tokens(6), preserve_rng_state=outer_preserves) for _ in ROUTES]
    paddle.add_n([each.square().sum() * (n + 1) for n, each in enumerate(outputs)]).backward()
    assert_gradients_as_without_recompute(model, ROUTES)


@both_kinds
@pytest.mark.parametrize("preserve", [True, False])
def test_one_router_used_twice_in_a_recomputed_layer(reentrant, preserve):
    def gradient(run):
        block = Block()
        with qb.replay_routes(block, ROUTES[:2], layers=[0]):
            loss = run(lambda hidden: block(block(hidden)), tokens(6)).square().sum()
        loss.backward()
        return block.router.gate.weight.grad.numpy()

    options = {"use_reentrant": reentrant, "preserve_rng_state": preserve}
    recomputed = gradient(lambda layer, hidden: recompute(layer, hidden, **options))
    np.testing.assert_allclose(recomputed, gradient(lambda layer, x: layer(x)), rtol=1e-5)


@both_kinds
@pytest.mark.parametrize("order", [[0, 1, 2, 3], [3, 1, 0, 2]])
@pytest.mark.parametrize("preserves", [[False] * 4, [False, True] * 2, [True, False] * 2], ids=str)
def test_without_the_random_state_each_pass_in_flight_keeps_its_routes(reentrant, order, preserves):
    """The first pass is older than the model's first replay."""
    model, losses, all_routes = Moe(), [], [None, ROUTES[0], ROUTES[1], None]
    for n, (routes, preserve) in enumerate(zip(all_routes, preserves, strict=True)):
        with replaying(model, routes):
            loss = forward(model, use_reentrant=reentrant, preserve_rng_state=preserve)
        losses.append(loss * (n + 1))
    for n in order:
        losses[n].backward()
    assert_gradients_as_without_recompute(model, all_routes)


@both_kinds
@pytest.mark.parametrize("first", [None, ROUTES[0]], ids=["unreplayed", "replayed"])
def test_a_paused_pass_without_the_random_state_keeps_its_routes(reentrant, first):
    model, options = Moe(), {"use_reentrant": reentrant, "preserve_rng_state": False}
    with qb.paused(model), qb.record_routes(model), replaying(model, first):
        loss = forward(model, **options)
    with qb.replay_routes(model, ROUTES[1]):
        loss = loss + forward(model, **options) * 2
    loss.backward()
    assert_gradients_as_without_recompute(model, [first, ROUTES[1]])


class OwnRecompute(paddle.autograd.PyLayer):
    """It saves no random state."""

    @staticmethod
    def forward(ctx, layer, hidden):
        ctx.layer, ctx.hidden = layer, hidden.detach()
        return layer(hidden)

    @staticmethod
    def backward(ctx, gradient):
        ctx.hidden.stop_gradient = False
        with paddle.set_grad_enabled(True):
            ctx.layer(ctx.hidden).backward(gradient)
        return ctx.hidden.grad


@pytest.mark.parametrize("order", [[0, 1, 2, 3], [2, 3, 1, 0]])
def test_under_another_recompute_each_pass_in_flight_keeps_its_routes(order):
    model, losses, all_routes = Moe(), [], [ROUTES[0], None, ROUTES[1], ROUTES[2]]
    for n, routes in enumerate(all_routes):
        with replaying(model, routes):
            own = OwnRecompute.apply(model, tokens(6)).square().sum() if n < 3 else None
            losses.append((forward(model, use_reentrant=True) if own is None else own) * (n + 1))
    for n in order:
        losses[n].backward()
    assert_gradients_as_without_recompute(model, all_routes)


def test_a_pass_under_another_recompute_from_before_the_first_replay_gets_no_other_routes():
    model = Moe()
    first = OwnRecompute.apply(model, tokens(6))
    with qb.replay_routes(model, ROUTES[0]):
        second = OwnRecompute.apply(model, tokens(6))
    assert_backward_is_refused(first.sum())
    del second


def test_a_recompute_that_shares_nothing_with_its_first_pass_is_refused():
    model = Moe()
    with qb.replay_routes(model, ROUTES[0]):
        output = model(tokens(6))
    output.register_hook(lambda gradient: gradient + 0 * model(tokens(6)))
    assert_backward_is_refused(output.sum())


@both_kinds
def test_a_pass_from_before_the_first_replay_leaves_a_later_one_its_routes(reentrant):
    model = Moe()
    first = forward(model, use_reentrant=reentrant)
    with qb.replay_routes(model, ROUTES[0]):
        second = forward(model, use_reentrant=reentrant, preserve_rng_state=False) * 2
    first.backward()
    second.backward()
    assert_gradients_as_without_recompute(model, [None, ROUTES[0]])


@both_kinds
def test_recording_leaves_out_the_second_pass(reentrant):
    model = Moe()
    with qb.record_routes(model) as recording:
        forward(model, use_reentrant=reentrant).backward()
    assert recording.routes.shape == [6, 2, 3]


@both_kinds
@pytest.mark.parametrize("preserve", [True, False])
def test_routes_are_let_go_with_their_graph(reentrant, preserve):
    model, replays = Moe(), []
    for routes in ROUTES:
        with qb.replay_routes(model, routes) as replay:
            forward(model, use_reentrant=reentrant, preserve_rng_state=preserve).backward()
        replays.append(weakref.ref(replay))
    del replay
    gc.collect()
    assert [each() for each in replays] == [None] * 3


@pytest.fixture
def new_tracker(monkeypatch):
    """An earlier test's graph may still hold the patch on fleet's."""
    tracker = type(get_rng_state_tracker())()
    monkeypatch.setattr("paddle.distributed.fleet.layers.mpu.random.RNG_STATE_TRACKER", tracker)


def is_tracker_patched():
    gc.collect()
    return vars(get_rng_state_tracker()).keys() != vars(type(get_rng_state_tracker())()).keys()


def test_without_recompute_fleets_tracker_is_as_it_was_when_the_block_ends(new_tracker):
    model = Moe()
    with qb.replay_routes(model, ROUTES[0]) as replay:
        loss = forward(model)
        assert is_tracker_patched()
    assert not is_tracker_patched()
    loss.backward()
    assert replay.tokens.tolist() == [6, 6]


@both_kinds
def test_with_recompute_fleets_tracker_is_as_it_was_once_the_graph_is_freed(reentrant, new_tracker):
    model = Moe()
    with qb.replay_routes(model, ROUTES[0]):
        loss = forward(model, use_reentrant=reentrant)
    loss.backward()
    del loss
    assert not is_tracker_patched()
    paddle.add_n([forward(model, use_reentrant=reentrant) * n for n in (2, 3)]).backward()
    assert_gradients_as_without_recompute(model, [ROUTES[0], None, None])


def test_a_saved_random_state_holds_nothing_of_ours():
    model = Moe()
    with qb.replay_routes(model, ROUTES[0]):
        saved = pickle.dumps(get_rng_state_tracker().get_states_tracker())
        forward(model)
    assert b"paddle_qb" not in saved and type(pickle.loads(saved)) is dict
