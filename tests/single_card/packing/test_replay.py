import copy

import numpy as np
import paddle
import pytest

import paddle_qb as qb
from paddle_qb.parallel import pack
from tests.single_card.packing.moe import HIDDEN, Block, Moe, loads, random_routes, tokens
from tests.support.balancing import counted, step


def chosen_under(routes, model, *inputs, **options):
    with qb.replay_routes(model, routes, **options), qb.record_routes(model) as recording:
        model(*inputs)
    return recording.routes.numpy()


def chosen_afresh(model, *inputs):
    with qb.paused(model), qb.record_routes(model) as recording:
        model(*inputs)
    return recording.routes


@pytest.mark.parametrize(
    ("experts", "top_k", "dtype"),
    [(16, 3, "uint8"), (256, 2, "uint8"), (255, 1, "uint8"), (256, 1, "int16"), (257, 2, "int16")],
)
def test_routes_take_the_smallest_type_and_ids_do_not_wrap(experts, top_k, dtype):
    balancer = qb.Balancer(experts, top_k)
    rising = paddle.arange(experts, dtype="float32").tile([2, 1])
    routes = chosen_afresh(balancer, rising, paddle.to_tensor([True, False]))
    last = list(range(experts - 1, experts - 1 - top_k, -1))
    assert routes.numpy().dtype == dtype and routes.shape == [2, 1, top_k]
    with qb.replay_routes(balancer, routes):
        assert balancer(-rising).tolist() == [last, list(range(top_k))]


def test_recording_joins_passes_or_keeps_them_apart_and_still_counts():
    router = Block().router
    with qb.record_routes(router) as recording:
        passes = [router(tokens(count, count))[1].tolist() for count in (5, 1, 1)]
    router(tokens(3))
    assert [each.numpy()[:, 0].tolist() for each in recording.micro_batches] == passes
    assert recording.routes.numpy()[:, 0].tolist() == [row for rows in passes for row in rows]
    assert counted(router.balancer) == 10


def test_experts_are_the_recorded_ones_and_weights_are_todays():
    router, hidden, routes = Block().router, tokens(9), random_routes(9, layers=1)
    with qb.replay_routes(router, routes):
        weights, indices = router(hidden)
    weights.sum().backward()
    ids = routes.numpy()[:, 0]
    scores = 1 / (1 + np.exp(-hidden.numpy() @ router.gate.weight.numpy()))
    is_chosen = (ids[..., None] == np.arange(16)).any(1)
    assert indices.dtype == paddle.int64 and indices.tolist() == ids.tolist()
    np.testing.assert_allclose(weights.numpy(), np.take_along_axis(scores, ids, 1), rtol=1e-5)
    gradient = hidden.numpy().T @ (is_chosen * scores * (1 - scores))
    np.testing.assert_allclose(router.gate.weight.grad.numpy(), gradient, atol=1e-5)


@pytest.mark.parametrize("method", ["margin", "k3"])
def test_replayed_tokens_count_in_the_loads_but_do_not_move_the_bias(method):
    model, routes = Moe(method=method), random_routes(40)
    chosen_under(routes, model, tokens(40))
    stats = step(model)
    np.testing.assert_array_equal(stats.load, loads(routes.numpy()))
    assert not stats.updated.any() and not np.any(stats.bias)

    only_fresh = Moe(method=method)
    chosen_under(routes, model, tokens(40))
    for each in (model, only_fresh):
        each(tokens(64, seed=1))
    stats = step(model)
    assert stats.tokens.tolist() == [104, 104]
    np.testing.assert_array_equal(stats.bias, step(only_fresh).bias)


def test_a_paused_replay_counts_nothing():
    model = Moe()
    with qb.paused(model):
        chosen_under(random_routes(8), model, tokens(8))
    assert not step(model).tokens.any()


def test_the_share_that_would_now_choose_otherwise():
    balancer = qb.Balancer(4, 2)
    scores = paddle.to_tensor([[4.0, 3, 2, 1]] * 6)
    same, reordered, other, none = [0, 1], [1, 0], [0, 2], [-1, -1]
    routes = paddle.to_tensor([same, same, reordered, other, none, other]).unsqueeze(1)
    with qb.replay_routes(balancer, routes) as replay:
        balancer(scores, paddle.arange(6) < 5)
    assert (replay.tokens.tolist(), replay.changed.tolist()) == ([4], [0.25])


@pytest.mark.parametrize("pad_value", [0, -1])
@pytest.mark.parametrize("mask_goes_to", ["router", "replay"])
def test_padding_is_spread_and_not_counted(pad_value, mask_goes_to):
    router, routes = Block(top_k=4).router, random_routes(8, layers=1, top_k=4)
    packed = pack([routes], multiple=16, pad_value=pad_value)
    masks = {"router": None, "replay": None} | {mask_goes_to: packed.mask}
    with qb.replay_routes(router, packed.values, mask=masks["replay"]):
        padding = router(tokens(16), masks["router"])[1].numpy()[8:]
    assert all(len(set(row)) == 4 for row in padding)
    assert np.bincount(padding.ravel()).tolist() == [2] * 16
    np.testing.assert_array_equal(step(router).load, loads(routes.numpy()))


def test_a_missing_last_token_and_a_row_of_minus_one_are_routed_afresh():
    model, hidden = Moe(layers=1), tokens(6)
    routes, expected = random_routes(5, layers=1).numpy(), chosen_afresh(model, hidden).numpy()
    routes[2] = -1
    expected[[0, 1, 3, 4]] = routes[[0, 1, 3, 4]]
    np.testing.assert_array_equal(chosen_under(paddle.to_tensor(routes), model, hidden), expected)
    stats = step(model)
    assert stats.tokens.tolist() == [6] and not stats.updated.any()


def test_each_sequence_of_a_batch_may_lack_its_last_token():
    model, hidden = Moe(layers=1), tokens(8).reshape([2, 4, HIDDEN])
    routes = random_routes(6, layers=1).reshape([2, 3, 1, 3])
    expected = chosen_afresh(model, hidden).numpy().reshape(2, 4, 1, 3)
    expected[:, :3] = routes.numpy()
    chosen = chosen_under(routes, model, hidden, mask=paddle.ones([2, 4]))
    np.testing.assert_array_equal(chosen.reshape(expected.shape), expected)


@pytest.mark.parametrize("count", [0, 1])
def test_routes_without_rows(count):
    balancer = qb.Balancer(16, 3)
    with qb.replay_routes(balancer, paddle.empty([0, 1, 3], "uint8")) as replay:
        assert balancer(paddle.ones([count, 16])).shape == [count, 3]
    assert replay.changed.tolist() == [0]


@pytest.mark.parametrize("row", [[3, -1, -1], [0, 1, 16], [5, 2, 5], [-2, -2, -2], [2**32, 1, 2]])
def test_a_wrong_row_is_refused_before_anything_runs(row):
    routes = random_routes(4).numpy().astype("int64")
    routes[2, 1] = row
    message = rf"token 2 the experts \[{row[0]}, .* layer 1 \(blocks.1.router.balancer\)"
    with pytest.raises(ValueError, match=message):
        qb.replay_routes(Moe(), paddle.to_tensor(routes)).__enter__()


def test_padding_without_any_mask_is_refused():
    with pytest.raises(ValueError, match=r"token 3 the experts \[0, 0, 0\].*padding needs a mask"):
        chosen_under(pack([random_routes(3)], multiple=4, axis=0).values, Moe(), tokens(4))


@pytest.mark.parametrize(
    ("routes", "options", "message"),
    [
        (range(4), {}, "NumPy array of integers, not range"),
        (np.ones([4, 2, 3]), {}, "must be integers"),
        (np.zeros([4, 3, 3], "uint8"), {}, r"token 0 the experts \[0, 0, 0\]"),
        (random_routes(4, layers=1), {}, "1 layers, but the model has 2 routers"),
        (random_routes(4).astype("float32"), {}, "must be integers"),
        (paddle.to_tensor(np.ones([4, 2, 3], "uint16")), {}, "uint16"),
        (random_routes(4)[0], {}, r"not \[tokens, layers, top_k=3\]"),
        (random_routes(4, top_k=2), {}, "top_k=3"),
        (random_routes(4, layers=3), {}, "3 layers, but the model has 2 routers"),
        (random_routes(4), {"layers": [0, 2]}, r"layers=\[0, 2\]"),
        (random_routes(4), {"layers": [0]}, r"layers=\[0\]"),
        (random_routes(2), {}, r"shape \[2, 2, 3\], but blocks.0.* 4 tokens"),
        (random_routes(5), {}, "4 tokens"),
        (random_routes(4), {"mask": paddle.ones([4, 1])}, "mask has shape"),
        ([random_routes(4)] * 2, {"mask": paddle.ones([4])}, "1 masks"),
        ([random_routes(4)] * 2, {}, "ran 1 times, but there are 2 micro-batches"),
        ([], {}, "has used all 0 micro-batches"),
    ],
)
def test_wrong_routes_are_refused_by_name(routes, options, message):
    model = Moe()
    with pytest.raises(ValueError, match=message):
        chosen_under(routes, model, tokens(4), **options)
    assert chosen_afresh(model, tokens(7)).tolist() == chosen_afresh(Moe(), tokens(7)).tolist()


def test_wrong_models_are_refused_by_name():
    routes, model = random_routes(4), Moe()
    with pytest.raises(ValueError, match="ids of 257 experts wrap"):
        chosen_under(routes.astype("uint8"), Moe(experts=257), tokens(4))
    with pytest.raises(ValueError, match="attach"):
        chosen_under(routes, paddle.nn.Identity(), tokens(4))
    with pytest.raises(ValueError, match=r"top_k \[2, 3\]"):
        chosen_afresh(paddle.nn.Sequential(Block(top_k=2), Block()), tokens(4))
    with pytest.raises(ValueError, match="already replaying"), qb.replay_routes(model, routes):
        chosen_under(routes, model, tokens(4))


def test_a_recording_of_routers_that_disagree_is_refused():
    first, second = Block(), Block()
    with qb.record_routes([first, second]) as recording:
        first(tokens(4))
        with pytest.raises(ValueError, match=r"1\.router\.balancer did not run"):
            _ = recording.routes
        second(tokens(3))
    with pytest.raises(ValueError, match=r"saw 4 tokens, but 1\.router\.balancer saw 3"):
        _ = recording.routes


def from_a_rollout_engine(routes, dtype):
    """Read-only NumPy, with rows of zeros for the dense layers 0 and 2."""
    whole = np.zeros([len(routes), 4, 3], dtype)
    whole[:, [1, 3]] = routes
    return np.frombuffer(whole.tobytes(), dtype).reshape(whole.shape)


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int32", "uint32"])
def test_numpy_routes_with_zeros_for_dense_layers_are_replayed(dtype):
    routes = random_routes(5).numpy()
    given = from_a_rollout_engine(routes, dtype)
    np.testing.assert_array_equal(chosen_under(given, Moe(), tokens(5)), routes)

    packed = pack(tokens(6), lengths=[6], multiple=8)
    cut = packed.plan.pack([given], pad_value=-1, allow_short=True).values
    chosen = chosen_under(cut, Moe(), packed.values, mask=packed.mask.numpy())
    np.testing.assert_array_equal(chosen[:5], routes)


def test_a_micro_batch_of_only_padding_needs_no_telling_of_dense_layers():
    model = Moe()
    chosen_under(np.zeros([4, 3, 3], "int32"), model, tokens(4), mask=np.zeros(4, bool))
    assert not step(model).tokens.any()


@pytest.mark.parametrize("earlier_replays", [0, 1])
def test_routes_of_another_numbering_are_refused_before_backward(earlier_replays):
    model, hidden = Moe(experts=64), tokens(100)
    routes = chosen_afresh(model, hidden).numpy()
    for _ in range(earlier_replays):
        chosen_under(routes, model, hidden)
    refusal = pytest.raises(ValueError, match=r"hardly match.*translate.*allow_unrelated=True")
    with refusal, qb.replay_routes(model, [routes, routes, routes, 63 - routes]):
        for _ in range(4):
            model(hidden)
        pytest.fail("the last forward pass ended")
    chosen = chosen_under(63 - routes, model, hidden, allow_unrelated=True)
    np.testing.assert_array_equal(chosen, 63 - routes)


def test_unrelated_routes_are_noticed_over_several_small_micro_batches():
    model, hidden = Moe(experts=64), tokens(40)
    routes = 63 - chosen_afresh(model, hidden).numpy()
    with pytest.raises(ValueError, match="hardly match"), qb.replay_routes(model, [routes] * 2):
        model(hidden), model(hidden)


def decode(model, hidden, prefill):
    with qb.record_routes(model) as recording:
        for piece in hidden.split([prefill] + [1] * (hidden.shape[1] - prefill), axis=1):
            model(piece)
    return recording


@pytest.mark.parametrize("prefill", [1, 4, 5])
def test_decoding_a_batch_gives_each_sequence_its_own_routes(prefill):
    model, hidden = Moe(), tokens(32).reshape([4, 8, HIDDEN])
    routes = decode(model, hidden[:, :7], prefill).routes
    whole = chosen_afresh(model, hidden).numpy()
    np.testing.assert_array_equal(routes, whole.reshape(4, 8, 2, 3)[:, :7])
    with qb.replay_routes(model, routes) as replay:  # The last token was only sampled.
        model(hidden)
    assert replay.tokens.tolist() == [28, 28] and not replay.changed.any()


@pytest.mark.parametrize(
    "shapes",
    [[[12], [4], [4]], [[4, 3], [4, 3]], [[4, 3], [4, 1], [3, 1]], [[4, 3], [4]], [[3, 4], [1, 4]]],
    ids=["flat", "two micro-batches", "a sequence ends", "partly flat", "time first"],
)
def test_passes_whose_sequences_are_not_known_are_not_joined(shapes):
    model = Moe()
    with qb.record_routes(model) as recording:
        for shape in shapes:
            model(paddle.randn([*shape, HIDDEN]))
    with pytest.raises(ValueError, match=r"passes of 12, .*which sequence.*micro_batches"):
        _ = recording.routes
    assert [len(each) for each in recording.micro_batches] == [np.prod(each) for each in shapes]


def test_pieces_of_one_sequence_are_joined_end_to_end():
    model, hidden = Moe(), tokens(9).unsqueeze(0)
    with qb.record_routes(model) as recording:
        for piece in hidden.split([4, 3, 2], axis=1):
            model(piece)
    np.testing.assert_array_equal(recording.routes, chosen_afresh(model, hidden))


def test_routes_with_the_batch_first_are_refused_for_tokens_with_the_time_first():
    routes = random_routes(6).reshape([2, 3, 2, 3])
    with pytest.raises(ValueError, match="swap the first two axes"):
        chosen_under(routes, Moe(), tokens(6).reshape([3, 2, HIDDEN]))


def test_a_stage_reads_its_own_layers():
    routes = random_routes(5, layers=6)
    chosen = chosen_under(routes, Moe(), tokens(5), layers=[1, 4])
    np.testing.assert_array_equal(chosen, routes.numpy()[:, [1, 4]])


def test_a_stage_without_a_router_replays_nothing():
    with qb.replay_routes(paddle.nn.Identity(), random_routes(5), layers=[]) as replay:
        pass
    assert replay.names == replay.tokens.tolist() == replay.changed.tolist() == []


def test_packed_rollouts_that_each_lack_their_last_route():
    model, lengths = Moe(layers=1), [5, 1, 4]
    rollouts = [random_routes(length - 1, 1, seed=length).astype("uint8") for length in lengths]
    packed = pack(tokens(10), lengths=lengths, multiple=4)
    routes = packed.plan.pack(rollouts, pad_value=-1, allow_short=True)
    expected = chosen_afresh(model, packed.values, packed.mask).numpy()
    expected[[0, 1, 2, 3, 6, 7, 8]] = np.concatenate([each.numpy() for each in rollouts])
    chosen = chosen_under(routes.values, model, packed.values, packed.mask)
    np.testing.assert_array_equal(chosen, expected)
    assert step(model).tokens.tolist() == [10]


def test_a_copy_of_the_model_routes_for_itself():
    balancer, scores = qb.Balancer(4, 1), paddle.to_tensor([[1.0, 0, 0, 0]])
    with qb.replay_routes(balancer, paddle.full([1, 1, 1], 3, "int64")):
        assert balancer(scores).item() == 3
        assert copy.deepcopy(balancer)(scores).item() == 0
