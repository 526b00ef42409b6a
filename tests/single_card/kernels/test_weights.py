"""From logits to weights and back, on the native path and on plain ops."""

import itertools
import os
import weakref

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle.distributed.fleet.utils import recompute

from paddle_qb.kernels import native
from paddle_qb.kernels.counts import Counts
from paddle_qb.kernels.dispatch import RouterKernel
from paddle_qb.kernels.routing import SCORES, Routing, Weighting
from tests.single_card.kernels.on_paddle import as_routed, check_case, tensor
from tests.support import cases, reference

pytestmark = pytest.mark.usefixtures("either_path")

ROUTING = Routing(40, 3)
WEIGHTINGS = [Weighting(*both, 2.5) for both in itertools.product([None, *SCORES], [False, True])]
every_weighting = pytest.mark.parametrize(
    "weighting", WEIGHTINGS, ids=lambda w: f"{w.score}-{w.renormalize}"
)


def route(logits, weighting, routing=ROUTING, **options):
    return RouterKernel(routing).route(
        logits, paddle.zeros([routing.num_experts]), weighting, **options
    )


def leaf(array):
    return paddle.to_tensor(np.float32(array), stop_gradient=False)


def some_logits(*leading):
    return np.random.default_rng(0).uniform(0.1, 3, (*leading, ROUTING.num_experts))


@every_weighting
@pytest.mark.parametrize("is_given", [False, True])
def test_weights_and_gradients_are_as_the_reference(weighting, is_given):
    kind = "logits" if weighting.score else "skewed"
    check_case(cases.Case(ROUTING, kind, masked=True, weighting=weighting, is_given=is_given))


@pytest.mark.parametrize("score", [F.sigmoid, F.softmax], ids=["sigmoid", "softmax"])
@pytest.mark.parametrize("renormalize", [False, True])
def test_they_are_those_of_a_router_written_in_paddle(score, renormalize):
    ours, theirs = leaf(some_logits(2, 9)), leaf(some_logits(2, 9))
    name = "sigmoid" if score is F.sigmoid else "softmax"
    weights, indices = route(ours, Weighting(name, renormalize))
    wanted, wanted_indices = score(theirs).topk(ROUTING.top_k)
    wanted = wanted / wanted.sum(-1, keepdim=True) if renormalize else wanted
    for each in (weights, wanted):
        each[..., 1:].square().sum().backward()
    np.testing.assert_array_equal(indices, wanted_indices)
    np.testing.assert_allclose(weights.numpy(), wanted.numpy(), rtol=1e-6)
    np.testing.assert_allclose(ours.grad.numpy(), theirs.grad.numpy(), atol=2e-7)


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("level", [-19, -50, -100, -1e4])
def test_renormalised_weights_sum_to_one_however_low_the_logits(score, level):
    logits = leaf(some_logits(5) + level)
    weights, _ = route(logits, Weighting(score, renormalize=True))
    weights[:, 0].sum().backward()
    np.testing.assert_allclose(weights.numpy().sum(1), 1, rtol=1e-6)
    assert (abs(logits.grad.numpy()).max(1) > 1e-3).all()


def test_scores_that_are_all_zero_give_weights_of_zero():
    logits = leaf(np.zeros((2, 40)))
    weights, _ = route(logits, Weighting(None, renormalize=True))
    weights.sum().backward()
    assert not weights.numpy().any() and np.isfinite(logits.grad.numpy()).all()


@every_weighting
def test_nan_in_padding_reaches_nothing_but_nan_in_a_token_shows(weighting):
    rows = some_logits(4)
    rows[1:3] = np.nan
    logits = leaf(rows)
    weights, _ = route(logits, weighting, mask=tensor(np.array([1, 0, 1, 1])))
    weights.sum().backward()
    assert not weights.numpy()[1].any() and not logits.grad.numpy()[1].any()
    assert np.isnan(weights.numpy()).all(1).tolist() == [False, False, True, False]


@every_weighting
@pytest.mark.parametrize("reentrant", [True, False])
def test_recompute_gives_the_same_gradient_even_at_first_use(monkeypatch, weighting, reentrant):
    monkeypatch.setattr("paddle_qb.kernels.fallback._faults", {})

    def layer(logits):
        return route(logits * 2, weighting)[0].square()

    recomputed, kept = leaf(some_logits(6)), leaf(some_logits(6))
    recompute(layer, recomputed, use_reentrant=reentrant, preserve_rng_state=False).sum().backward()
    layer(kept).sum().backward()
    assert kept.grad.numpy().any()
    np.testing.assert_array_equal(recomputed.grad, kept.grad)


@pytest.mark.parametrize("score", ["sigmoid", "softmax"])
@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_under_amp_weights_are_float32_and_the_gradient_has_the_logits_dtype(
    monkeypatch, score, dtype
):
    """`auto_cast` does nothing on a CPU, so this sets what it would set on a GPU."""
    values, weighting = np.float16(some_logits(6)), Weighting(score)
    wide, logits = leaf(values), paddle.to_tensor(values.astype(dtype), stop_gradient=False)
    wanted, _ = route(wide, weighting)
    with monkeypatch.context() as patch:
        tracer = paddle.base.framework._dygraph_tracer()
        patch.setattr(tracer, "_amp_dtype", "bfloat16")
        patch.setattr(tracer, "_amp_level", paddle.base.core.AmpLevel.O2)
        weights, _ = route(logits, weighting)
    (weights.sum() + wanted.sum()).backward()
    np.testing.assert_array_equal(weights.numpy(), wanted.numpy(), strict=True)
    np.testing.assert_array_equal(logits.grad.numpy(), wide.grad.numpy().astype(dtype), strict=True)


def test_views_get_their_gradient_and_outputs_may_be_changed_in_place():
    weighting = Weighting("softmax")
    plainly, base = leaf(some_logits(6)), leaf(some_logits(6).T)
    (route(plainly, weighting)[0] * 2).sum().backward()
    weights, _ = route(base.transpose([1, 0]), weighting)
    weights.scale_(2).transpose([1, 0]).sum().backward()
    np.testing.assert_array_equal(base.grad.numpy().T, plainly.grad.numpy())


def test_no_tokens_still_reach_the_gate():
    gate = leaf(np.ones((4, 40)))
    weights, indices = route(paddle.zeros([0, 4]) @ gate, Weighting())
    assert weights.shape == indices.shape == [0, 3]
    assert not weights.stop_gradient


def test_a_retained_graph_gives_its_gradient_again():
    logits = leaf(some_logits(2))
    loss = route(logits, Weighting())[0].sum()
    (wanted,) = paddle.grad(loss, logits, retain_graph=True)
    loss.backward(retain_graph=True)
    np.testing.assert_array_equal(logits.grad, wanted)
    np.testing.assert_array_equal(paddle.grad(loss, logits, retain_graph=True)[0], wanted)
    loss.backward()
    np.testing.assert_array_equal(logits.grad, 2 * wanted)


@pytest.mark.parametrize("score", ["sigmoid", "softmax"])
@pytest.mark.parametrize(
    "backward",
    [
        lambda loss, _, **options: loss.backward(**options),
        lambda loss, _, **options: paddle.autograd.backward([loss], **options),
        paddle.grad,
    ],
    ids=["method", "function", "grad"],
)
def test_backward_frees_the_saved_tensors_although_the_loss_is_kept(monkeypatch, score, backward):
    monkeypatch.setenv("PADDLE_QB_KERNEL", "native")
    route(leaf(some_logits(2)), Weighting(score))  # The kernel's first-use check saves tensors too.
    saved, stock = [], native._Backward.__init__

    def watch(hook, *arguments):
        stock(hook, *arguments)
        saved.extend(weakref.ref(each) for each in (hook._saved, hook._logits) if each is not None)

    monkeypatch.setattr(native._Backward, "__init__", watch)
    logits = leaf(some_logits(2))
    loss = route(logits, Weighting(score))[0].sum()
    backward(loss, logits, retain_graph=True)
    assert saved and all(each() is not None for each in saved)
    backward(loss, logits)
    assert all(each() is None for each in saved)
    with pytest.raises(Exception, match="retain_graph=True"):
        backward(loss, logits)


@pytest.mark.parametrize("detached", [False, True])
def test_logits_changed_before_backward_never_give_a_wrong_gradient(monkeypatch, detached):
    monkeypatch.setenv("PADDLE_QB_KERNEL", "native")
    logits = leaf(some_logits(2)) * 2
    weights, _ = route(logits, Weighting("softmax"))
    (logits.detach() if detached else logits).scale_(3)
    with pytest.raises(Exception, match="changed in place"):
        weights.sum().backward()


def test_a_second_derivative_is_refused():
    logits = leaf(some_logits(2))
    with pytest.raises(Exception, match="create_graph"):
        paddle.grad(route(logits, Weighting())[0].sum(), logits, create_graph=True)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"score": "tanh"}, "score must be"),
        ({"renormalize": "false"}, "renormalize must be True or False"),
        ({"select_on": "both"}, "select_on must be"),
        *(({"scale": x}, "scale must be") for x in (np.nan, np.inf, 1e39, "2", None)),
    ],
    ids=str,
)
def test_a_weighting_that_makes_no_sense_is_refused(options, cause):
    with pytest.raises(ValueError, match=cause):
        Weighting(**options)


@pytest.mark.slow
@pytest.mark.parametrize("score", SCORES)
def test_a_trained_routers_logits_are_routed_as_the_reference(score):
    if not (folder := os.environ.get("PADDLE_QB_ROUTERS")):
        pytest.skip("PADDLE_QB_ROUTERS names no folder")
    with np.load(f"{folder}/granite-logits.npz") as recorded:
        layers = recorded["logits"][:, ::12]
    routing, weighting = Routing(32, 8), Weighting(score, renormalize=True)
    bias = np.random.default_rng(0).normal(0, 0.01, 32).astype(np.float32)
    for logits in layers.reshape(len(layers), -1, 32):
        counts, widened = Counts.zeros(routing), leaf(logits)
        weights, indices = RouterKernel(routing).route(
            widened, tensor(bias), weighting, counts=counts
        )
        weights[:, 0].sum().backward()
        wanted = reference.route(logits, bias, routing, weighting=weighting)
        reference.assert_same(as_routed(indices, counts), wanted)
        right = reference.weigh(logits, wanted.indices, weighting, np.eye(8)[[0] * len(logits)])
        np.testing.assert_allclose(weights.numpy(), right[0], rtol=5e-6)
        np.testing.assert_allclose(widened.grad.numpy(), right[1], atol=1e-6)
