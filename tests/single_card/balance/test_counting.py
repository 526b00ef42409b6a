"""Each real training token counts once, and nothing else does."""

import contextlib
import functools

import numpy as np
import paddle
import pytest
from paddle.distributed.fleet.utils import recompute

import paddle_qb as qb
from paddle_qb.balance import counter
from tests.support.balancing import bias_bytes, counted, step
from tests.support.scores import Gate

both_methods = pytest.mark.parametrize("method", ["margin", "k3"])


@pytest.mark.parametrize(
    "reentrant", [(True, True, True), (False, False, False), (False, False, True)], ids=str
)
@pytest.mark.parametrize("jitter", [False, True])
def test_recompute_counts_once_and_chooses_the_same(reentrant, jitter):
    choices = {qb.QuantileRouter(16, 8, 2, jitter=jitter): [] for _ in reentrant}

    def block(router, hidden):
        weights, indices = router(hidden)
        choices[router].append(indices.numpy())
        return hidden * weights.sum(-1, keepdim=True)

    for micro_batch in (1, 2):
        hidden = paddle.randn([64, 16])
        hidden.stop_gradient = False
        for router, kind in zip(choices, reentrant, strict=True):
            layer = functools.partial(block, router)
            hidden = recompute(layer, hidden, use_reentrant=kind, preserve_rng_state=False)
        hidden.sum().backward()
        for router, chosen in choices.items():
            assert len(chosen) == 2 * micro_batch
            np.testing.assert_array_equal(*chosen[-2:])
            assert counted(router.balancer) == 64 * micro_batch


def test_a_failed_backward_pass_does_not_stop_the_counting():
    def fail(_):
        raise MemoryError

    router = qb.QuantileRouter(16, 8, 2)
    weights, _ = router(paddle.randn([64, 16]))
    weights.register_hook(fail)
    with pytest.raises(Exception, match="MemoryError"):
        weights.sum().backward()
    router(paddle.randn([64, 16]))
    assert counted(router.balancer) == 128


@pytest.mark.slow
def test_to_static_counts_every_call():
    router = paddle.jit.to_static(qb.QuantileRouter(16, 8, 2))
    for _ in range(3):
        router(paddle.randn([64, 16]))[0].sum().backward()
    assert counted(router.balancer) == router.balancer.routed_layer.counter.tokens == 192
    assert router.gate.weight.grad.numpy().any()
    with pytest.raises(ValueError, match="full_graph=False"):
        paddle.jit.to_static(qb.Balancer(8, 2), full_graph=True)(paddle.rand([4, 8]))


@pytest.mark.parametrize("context", [paddle.no_grad, contextlib.nullcontext])
def test_evaluation_is_not_counted(context):
    router = qb.QuantileRouter(16, 8, 2)
    router(paddle.randn([64, 16]))
    router.eval()
    with context():
        router(paddle.randn([32, 16]))
    router.train()
    router(paddle.randn([64, 16]))
    assert counted(router.balancer) == 128


def test_paused_nests_and_ends_with_its_block():
    router, hidden = qb.QuantileRouter(16, 8, 2), paddle.randn([10, 16])
    with pytest.raises(KeyError), qb.paused(router):
        with qb.paused([router]):
            _, while_paused = router(hidden)
        router(hidden)
        raise KeyError
    assert counted(router.balancer) == 0
    np.testing.assert_array_equal(router(hidden)[1], while_paused)
    assert counted(router.balancer) == 10


@both_methods
@pytest.mark.parametrize("dtype", ["bool", "int64", "float32"])
def test_padding_is_as_if_absent(method, dtype):
    scores, real = Gate(8).scores(8), np.arange(8) % 2 == 0
    padded, plain = (qb.Balancer(8, 2, method=method) for _ in range(2))
    indices = padded(paddle.to_tensor(scores), paddle.to_tensor(real.astype(dtype))).numpy()
    np.testing.assert_array_equal(indices[real], plain(paddle.to_tensor(scores[real])))
    np.testing.assert_array_equal(indices[~real], [[0, 1], [2, 3], [4, 5], [6, 7]])
    np.testing.assert_array_equal(padded.counts.histogram, plain.counts.histogram)
    assert step([padded, plain]).tokens.tolist() == [4, 4]
    assert bias_bytes(padded) == bias_bytes(plain)


@pytest.mark.parametrize("shape", [[8, 8], [8, 1], [1, 8], [1], [], [2, 4]])
def test_a_mask_of_another_shape_is_refused(shape):
    with pytest.raises(ValueError, match="mask has shape"):
        qb.Balancer(8, 2)(paddle.rand([8, 8]), paddle.ones(shape, "bool"))


@both_methods
def test_bad_rows_are_routed_reported_and_left_out(method):
    good = Gate(8).scores(100)
    bad = np.array([[np.nan] * 8, [-np.inf] * 8, [np.inf] + [0] * 7, [1, 1] + [-np.inf] * 6], "f4")
    spoilt, clean = (qb.Balancer(8, 2, method=method) for _ in range(2))
    indices = spoilt(paddle.to_tensor(np.concatenate([bad, good]))).numpy()
    assert spoilt(paddle.zeros([0, 8])).shape == [0, 2]
    clean(paddle.to_tensor(good))
    stats = step([spoilt, clean])
    np.testing.assert_array_equal(indices[:4], [[0, 1], [2, 3], [4, 5], [6, 7]])
    assert (stats.bad_rows.tolist(), stats.tokens.tolist()) == ([4, 0], [100, 100])
    assert bias_bytes(spoilt) == bias_bytes(clean)


def test_a_missing_callback_is_one_warning(our_warnings):
    balancer, scores = qb.Balancer(4, 1), paddle.rand([1, 4])
    for _ in range(counter.MAX_MICRO_BATCHES + 5):
        balancer(scores)
    (warning,) = our_warnings()
    assert "QuantileBalancingCallback" in warning


@pytest.mark.parametrize("registered", [False, True])
def test_a_step_with_more_tokens_than_int32_holds_is_refused(monkeypatch, registered):
    assert np.iinfo(np.int32).max >= counter.MAX_TOKENS
    monkeypatch.setattr(counter, "MAX_TOKENS", 100)
    balancer, scores = qb.Balancer(4, 1), paddle.rand([40, 4])
    if registered:
        step(balancer)
    for _ in range(5):
        balancer(scores)
    with pytest.raises(ValueError, match="more than 100 tokens"):
        step(balancer)
    balancer(scores)
    assert step(balancer).tokens[0] == 40
