"""The native kernel and plain ops, as Paddle's tensors reach them."""

import copy
import pickle

import numpy as np
import paddle
import pytest

from paddle_qb._compat import divide
from paddle_qb.kernels.counts import ControlState, Counts
from paddle_qb.kernels.dispatch import RouterKernel
from paddle_qb.kernels.plain_scores import exact_scores
from paddle_qb.kernels.routing import Routing, Weighting
from tests.single_card.kernels.on_paddle import check_case, route_tensor, tensor
from tests.support import cases, reference
from tests.support.reference import assert_same

pytestmark = pytest.mark.usefixtures("either_path")

ROUTING = Routing(12, 2, num_groups=3, top_groups=2)
GIVEN = cases.Case(ROUTING, "skewed", masked=True).inputs()


@pytest.mark.slow
@pytest.mark.parametrize("kind", cases.KINDS)
def test_awkward_scores_are_as_the_reference(kind):
    shapes = [shape for shape in cases.SHAPES if shape[0] < 1000]
    for case in cases.sweep(shapes=shapes, kinds=[kind], max_scores=4000, seed=3):
        check_case(case)


@pytest.mark.slow
def test_random_shapes_and_the_limits_are_as_the_reference():
    largest = cases.Case(Routing(4096, 64), "skewed", tokens=3)
    for case in [largest, *cases.random_cases(40, max_scores=4000, seed=4)]:
        check_case(case)


@pytest.mark.parametrize("value", [np.nan, -np.inf, np.inf])
def test_a_bad_row_gets_distinct_experts_and_changes_no_count(value):
    spoilt = np.vstack([GIVEN.scores, np.full((1, 12), value, np.float32)])
    routed, clean = (route_tensor(tensor(x), GIVEN.bias, ROUTING) for x in (spoilt, GIVEN.scores))
    assert routed.indices[-1].tolist() == [2, 3]  # 67 rows of 2 have gone round 12 experts
    assert_same(routed._replace(indices=routed.indices[:-1]), clean._replace(bad_rows=np.ones(1)))


@pytest.mark.parametrize("score", ["sigmoid", "sqrt-softplus", "softmax"])
def test_plain_scores_have_the_bits_of_the_reference(score):
    logits = 4 * np.random.default_rng(0).standard_normal([4096, 24], "float32")
    wanted = getattr(reference, score.replace("-", "_"))(logits)
    np.testing.assert_array_equal(exact_scores(tensor(logits), score), wanted)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_division_is_correctly_rounded(dtype):
    left, right = 1 + np.random.default_rng(0).random([2, 100, 200], dtype)
    np.testing.assert_array_equal(divide(tensor(left), tensor(right)), left / right)


def test_no_rows_give_no_indices():
    routed = route_tensor(paddle.zeros([0, 12]), GIVEN.bias, ROUTING)
    assert_same(routed, reference.route(GIVEN.scores[:0], GIVEN.bias, ROUTING))
    assert routed.indices.dtype == np.int64


@pytest.mark.parametrize(
    "experts", [3, *(pytest.param(n, marks=pytest.mark.slow) for n in (257, 896))]
)
@pytest.mark.parametrize("dtype", [*cases.DTYPES, "float64"])
def test_any_width_and_dtype_transposed(experts, dtype):
    case = cases.Case(Routing(experts, 2), "skewed", tokens=9, dtype=dtype)
    given = case.inputs()
    transposed = tensor(given.scores.T.copy()).transpose([1, 0])
    assert not transposed.is_contiguous()
    assert_same(route_tensor(transposed, given.bias, case.routing), case.expected())
    assert not transposed.is_contiguous()


def test_views_that_start_inside_their_storage():
    scores, mask = tensor(GIVEN.scores), tensor(GIVEN.mask)
    for rows in (slice(5, 40), slice(1, None, 2)):
        wanted = reference.route(GIVEN.scores[rows], GIVEN.bias, ROUTING, mask=GIVEN.mask[rows])
        assert_same(route_tensor(scores[rows], GIVEN.bias, ROUTING, mask=mask[rows]), wanted)


def test_negative_scores_stay_inside_the_chosen_group():
    scores = -tensor(np.array([[5, 6, 7, 3, 1, 2, 0.5, 9, 9]], np.float32))
    routed = route_tensor(scores, np.zeros(9, np.float32), Routing(9, 2, num_groups=3))
    assert routed.indices.tolist() == [[4, 5]]


def test_counts_grow_in_place_and_no_gradient_is_recorded():
    scores, counts = paddle.to_tensor(GIVEN.scores, stop_gradient=False), Counts.zeros(ROUTING)
    addresses = [each.data_ptr() for each in counts]
    for _ in range(2):
        _, indices = RouterKernel(ROUTING).route(
            scores, tensor(GIVEN.bias), None, counts=counts, row=0
        )
    assert [each.data_ptr() for each in counts] == addresses
    assert counts.load.numpy().sum() == 2 * 67 * 2
    assert indices.stop_gradient and counts.histogram.stop_gradient and not scores.stop_gradient


@pytest.mark.parametrize("method", cases.METHODS)
def test_nothing_is_read_back_to_the_cpu(monkeypatch, method):
    routing = cases.routing_of((12, 2, 3, 2), method)
    scores, bias, mask = map(tensor, (GIVEN.scores, GIVEN.bias, GIVEN.mask))
    kernel, counts, step = RouterKernel(routing), Counts.zeros(routing), paddle.ones([1], "int64")
    scores.stop_gradient = False

    def every_call():
        weights, indices = kernel.route(scores, bias, Weighting("softmax"), mask, counts, 0, step)
        weights.sum().backward()
        kernel.count(indices, mask, counts, 0)

    every_call()  # The self-tests do read.
    with monkeypatch.context() as patch:
        for name in ("numpy", "item", "tolist", "__bool__", "__int__", "__float__", "__array__"):
            patch.setattr(paddle.Tensor, name, lambda *_, name=name, **__: pytest.fail(name))
        every_call()
    assert counts.load.numpy().sum() == GIVEN.mask.sum() * 2 * 4


@pytest.mark.parametrize(
    "is_padding",
    [
        lambda t: t % 128 >= 126,
        lambda t: t % 32 == 0,
        lambda t: t >= 8000,
        lambda t: np.random.default_rng(0).random(len(t)) < 0.03,
    ],
    ids=["ends of rows", "every 32nd", "tail", "random"],
)
def test_padding_of_any_pattern_is_spread_evenly(is_padding):
    padding, kernel = is_padding(np.arange(8192)), RouterKernel(Routing(256, 8))
    _, indices = kernel.route(
        paddle.zeros([8192, 256]), paddle.zeros([256]), None, tensor(~padding)
    )
    assert np.ptp(np.bincount(indices.numpy()[padding].ravel(), minlength=256)) <= 1


def test_the_turns_of_padding_start_afresh_in_each_span():
    check_case(cases.Case(Routing(7, 2), tokens=2 * 2**14 + 200, masked=True))


def test_padding_that_is_not_spread_chooses_like_a_token_but_is_not_counted():
    options = {"mask": tensor(GIVEN.mask), "spread_masked": False}
    routed = route_tensor(tensor(GIVEN.scores), GIVEN.bias, ROUTING, **options)
    real = reference.route(GIVEN.scores[GIVEN.mask], GIVEN.bias, ROUTING)
    assert_same(
        routed, real._replace(indices=reference.route(GIVEN.scores, GIVEN.bias, ROUTING).indices)
    )


def test_loads_can_be_counted_without_a_histogram():
    counts, bias = Counts.zeros(ROUTING, histogram=False), tensor(GIVEN.bias[None])
    RouterKernel(ROUTING).route(tensor(GIVEN.scores), bias, None, counts=counts)
    np.testing.assert_array_equal(
        counts.load, reference.route(GIVEN.scores, GIVEN.bias, ROUTING).load
    )


@pytest.mark.parametrize("dtype", ["int64", "int32", "int16"])
def test_choices_made_elsewhere_are_counted_but_for_padding_and_strays(dtype):
    indices, mask = cases.some_indices(60, 5, 12).astype(dtype), GIVEN.mask[:60]
    kernel, counts = RouterKernel(ROUTING), Counts.zeros(ROUTING, rows=3, histogram=False)
    kernel.count(tensor(indices.reshape(6, 10, 5)), tensor(mask.reshape(6, 10) * 2.0), counts, 2)
    kernel.count(tensor(indices)[:, ::2], None, counts, None)
    kernel.count(tensor(indices[:0]), None, counts, 0)
    first, second = reference.count(indices, mask, 12), reference.count(indices[:, ::2], None, 12)
    np.testing.assert_array_equal(counts.load, first + second)
    np.testing.assert_array_equal(counts.micro_batches, np.outer([0, 0, 1], first))


def test_padding_can_be_added_to_its_micro_batch_alone():
    indices, mask = cases.some_indices(60, 5, 12), GIVEN.mask[:60]
    counts = Counts.zeros(ROUTING, rows=3, histogram=False)
    RouterKernel(ROUTING).count(tensor(indices), tensor(mask), counts, 1, padding=True)
    padding = reference.count(indices, ~mask, 12)
    assert padding.any() and not counts.load.numpy().any()
    np.testing.assert_array_equal(counts.micro_batches, np.outer([0, 1, 0], padding))


def test_passes_that_count_and_passes_that_do_not_are_each_prepared_once(monkeypatch):
    kernel, counts, kinds = RouterKernel(ROUTING), Counts.zeros(ROUTING), []
    prepare, biases = kernel._prepare, tensor(np.stack([0 * GIVEN.bias, GIVEN.bias]))
    monkeypatch.setattr(
        kernel, "_prepare", lambda *given: kinds.append(given[0]) or prepare(*given)
    )
    for tokens in (5, 67, 20):  # A row of a bias is a new tensor each time.
        wanted = reference.route(GIVEN.scores[:tokens], GIVEN.bias, ROUTING).indices
        for each in (counts, None):
            _, indices = kernel.route(tensor(GIVEN.scores[:tokens]), biases[1], None, counts=each)
            np.testing.assert_array_equal(indices, wanted)
        kernel.count(indices, None, counts, None)
    assert kinds == ["route and count", "route", "count"]


def test_a_strided_bias_and_control_are_read_anew_in_each_call():
    kernel, counts, both = RouterKernel(ROUTING), Counts.zeros(ROUTING), paddle.zeros([12, 2])
    bias, scores = both[:, 0], tensor(GIVEN.scores)
    state = ControlState(paddle.zeros([1], "int64"), -paddle.ones([1]), both[:, 1])
    kernel.route(scores, bias, None, counts=counts, control=state)
    counts.clear()
    both.add_(tensor(np.stack([GIVEN.bias, -GIVEN.bias], 1)))
    kernel.route(scores, bias, None, counts=counts, control=state)
    for load, sign in (counts.load, 1), (counts.control, -1):
        wanted = reference.route(GIVEN.scores, sign * GIVEN.bias, ROUTING)
        np.testing.assert_array_equal(load, wanted.load)


def test_a_kernel_that_has_run_can_be_copied_and_pickled():
    kernel, inputs = RouterKernel(ROUTING), (tensor(GIVEN.scores), tensor(GIVEN.bias))
    _, indices = kernel.route(*inputs, None, counts=Counts.zeros(ROUTING))
    for other in (copy.deepcopy(kernel), pickle.loads(pickle.dumps(kernel))):
        np.testing.assert_array_equal(other.route(*inputs, None)[1], indices)


def released():
    bias = tensor(GIVEN.bias)
    bias._clear_dataptr()
    return bias


@pytest.mark.parametrize(
    ("name", "make", "cause"),
    [
        ("logits", lambda: paddle.zeros([67, 11]), r"shape \[67, 11\], but num_experts=12"),
        ("logits", lambda: paddle.zeros([]), r"shape \[\], but num_experts=12"),
        ("logits", lambda: paddle.zeros([67, 12], "int32"), "must be floating point"),
        ("logits", lambda: GIVEN.scores, "must be a paddle.Tensor, not ndarray"),
        ("logits", lambda: tensor(GIVEN.scores).to_sparse_coo(2), "scores must be a dense"),
        ("bias", lambda: paddle.zeros([11]), r"bias must be .* \[12\]"),
        ("bias", lambda: paddle.zeros([12], "float16"), "bias must be paddle.float32"),
        ("bias", released, "bias holds no memory"),
        ("mask", lambda: paddle.ones([66], "bool"), r"tokens have shape \[67\]"),
        ("jitter_step", lambda: paddle.ones([1], "int32"), "jitter_step must be paddle.int64"),
        ("counts", lambda: Counts.zeros(Routing(11, 2)), "histogram must be"),
        ("row", lambda: 1, "row=1, but micro_batches has 1 rows"),
        ("row", lambda: -1, "row=-1"),
        ("given", lambda: paddle.zeros([67, 3], "int64"), r"given must be .* \[67, 2\]"),
        ("given", lambda: paddle.zeros([67, 2]), "given must be integers"),
    ],
)
def test_what_would_be_a_memory_fault_is_refused_even_after_a_good_call(name, make, cause):
    kernel = RouterKernel(ROUTING)
    good = {"logits": tensor(GIVEN.scores), "bias": tensor(GIVEN.bias), "weighting": Weighting()}
    good["counts"] = Counts.zeros(ROUTING)
    kernel.route(**good)
    with pytest.raises(ValueError, match=cause):
        kernel.route(**good | {name: make()})


@pytest.mark.parametrize("name", Counts._fields)
@pytest.mark.parametrize(
    "spoil",
    [
        lambda counter: counter._clear_data(),
        lambda counter: paddle.zeros([2])._share_underline_tensor_to(counter),
    ],
    ids=["released", "given other storage"],
)
def test_counts_that_were_changed_in_place_are_checked_again(name, spoil):
    kernel, counts = RouterKernel(ROUTING), Counts.zeros(ROUTING)
    kernel.route(tensor(GIVEN.scores), tensor(GIVEN.bias), None, counts=counts)
    spoil(getattr(counts, name))
    with pytest.raises(ValueError, match=name):
        kernel.route(tensor(GIVEN.scores), tensor(GIVEN.bias), None, counts=counts)


@pytest.mark.parametrize("name", ControlState._fields)
def test_a_control_state_that_was_released_is_refused(name):
    kernel, counts = RouterKernel(ROUTING), Counts.zeros(ROUTING)
    state = ControlState(paddle.zeros([1], "int64"), paddle.ones([1]), tensor(GIVEN.bias))
    kernel.route(tensor(GIVEN.scores), tensor(GIVEN.bias), None, counts=counts, control=state)
    getattr(state, name)._clear_data()
    with pytest.raises(ValueError, match=f"{name} holds no memory"):
        kernel.route(tensor(GIVEN.scores), tensor(GIVEN.bias), None, counts=counts, control=state)


def test_a_bias_of_another_dtype_at_the_same_address_is_refused():
    kernel, bias = RouterKernel(ROUTING), tensor(GIVEN.bias)
    kernel.route(tensor(GIVEN.scores), bias, None)
    bias.view("int32")._share_underline_tensor_to(bias)
    with pytest.raises(ValueError, match="bias must be"):
        kernel.route(tensor(GIVEN.scores), bias, None)
