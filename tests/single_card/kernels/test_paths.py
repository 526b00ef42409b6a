"""The native kernel and plain ops, as Paddle's tensors reach them."""

import numpy as np
import paddle
import pytest

from paddle_qb.kernels import dispatch
from paddle_qb.kernels.counts import Counts
from paddle_qb.kernels.routing import Routing
from tests.single_card.kernels.on_paddle import route_case, route_tensor, tensor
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
        print(repr(case))
        assert_same(route_case(case), case.expected())


@pytest.mark.slow
def test_random_shapes_and_the_limits_are_as_the_reference():
    largest = cases.Case(Routing(4096, 64), "skewed", tokens=3)
    for case in [largest, *cases.random_cases(40, max_scores=4000, seed=4)]:
        print(repr(case))
        assert_same(route_case(case), case.expected())


@pytest.mark.parametrize("value", [np.nan, -np.inf, np.inf])
def test_b6_a_bad_row_gets_distinct_experts_and_changes_no_count(value):
    spoilt = np.vstack([GIVEN.scores, np.full((1, 12), value, np.float32)])
    routed, clean = (route_tensor(tensor(x), GIVEN.bias, ROUTING) for x in (spoilt, GIVEN.scores))
    assert routed.indices[-1].tolist() == [2, 3]  # 67 rows of 2 have gone round 12 experts
    assert_same(routed._replace(indices=routed.indices[:-1]), clean._replace(bad_rows=np.ones(1)))


def test_b6_no_rows_give_no_indices():
    routed = route_tensor(paddle.zeros([0, 12]), GIVEN.bias, ROUTING)
    assert_same(routed, reference.route(GIVEN.scores[:0], GIVEN.bias, ROUTING))
    assert routed.indices.dtype == np.int64


@pytest.mark.parametrize(
    "experts", [3, *(pytest.param(n, marks=pytest.mark.slow) for n in (257, 896))]
)
@pytest.mark.parametrize("dtype", [*cases.DTYPES, "float64"])
def test_b13_any_width_and_dtype_transposed(experts, dtype):
    case = cases.Case(Routing(experts, 2), "skewed", tokens=9, dtype=dtype)
    given = case.inputs()
    transposed = tensor(given.scores.T.copy()).transpose([1, 0])
    assert not transposed.is_contiguous()
    assert_same(route_tensor(transposed, given.bias, case.routing), case.expected())
    assert not transposed.is_contiguous()


def test_b13_views_that_start_inside_their_storage():
    scores, mask = tensor(GIVEN.scores), tensor(GIVEN.mask)
    for rows in (slice(5, 40), slice(1, None, 2)):
        wanted = reference.route(GIVEN.scores[rows], GIVEN.bias, ROUTING, mask=GIVEN.mask[rows])
        assert_same(route_tensor(scores[rows], GIVEN.bias, ROUTING, mask=mask[rows]), wanted)


def test_b14_negative_scores_stay_inside_the_chosen_group():
    scores = -tensor(np.array([[5, 6, 7, 3, 1, 2, 0.5, 9, 9]], np.float32))
    routed = route_tensor(scores, np.zeros(9, np.float32), Routing(9, 2, num_groups=3))
    assert routed.indices.tolist() == [[4, 5]]


def test_counts_grow_in_place_and_no_gradient_is_recorded():
    scores, counts = paddle.to_tensor(GIVEN.scores, stop_gradient=False), Counts.zeros(ROUTING)
    addresses = [each.data_ptr() for each in counts]
    for _ in range(2):
        indices = dispatch.route(scores, tensor(GIVEN.bias), ROUTING, counts=counts)
    assert [each.data_ptr() for each in counts] == addresses
    assert counts.load.numpy().sum() == 2 * 67 * 2
    assert indices.stop_gradient and counts.histogram.stop_gradient and not scores.stop_gradient


@pytest.mark.parametrize("method", cases.METHODS)
def test_nothing_is_read_back_to_the_host(monkeypatch, method):
    routing = cases.routing_of((12, 2, 3, 2), method)
    scores, bias, mask = map(tensor, (GIVEN.scores, GIVEN.bias, GIVEN.mask))
    counts, step = Counts.zeros(routing), paddle.ones([1], "int64")
    dispatch.describe(routing, scores.dtype, scores.place)
    with monkeypatch.context() as patch:
        for name in ("numpy", "item", "tolist", "__bool__", "__int__", "__float__", "__array__"):
            patch.setattr(paddle.Tensor, name, lambda *_, name=name, **__: pytest.fail(name))
        dispatch.route(scores, bias, routing, mask=mask, counts=counts, jitter_step=step)
    assert counts.load.numpy().sum() == GIVEN.mask.sum() * 2


def released():
    bias = tensor(GIVEN.bias)
    bias._clear_dataptr()
    return bias


@pytest.mark.parametrize(
    ("name", "make", "cause"),
    [
        ("scores", lambda: paddle.zeros([67, 11]), r"scores must be .* \[67, 12\]"),
        ("scores", lambda: tensor(GIVEN.scores).to_sparse_coo(2), "scores must be a dense"),
        ("bias", lambda: paddle.zeros([11]), r"bias must be .* \[12\]"),
        ("bias", lambda: paddle.zeros([12], "float16"), "bias must be paddle.float32"),
        ("bias", released, "bias holds no memory"),
        ("mask", lambda: paddle.ones([66], "bool"), r"mask must be .* \[67\]"),
        ("jitter_step", lambda: paddle.ones([1], "int32"), "jitter_step must be paddle.int64"),
        ("counts", lambda: Counts.zeros(Routing(11, 2)), "histogram must be"),
    ],
)
def test_what_would_be_a_memory_fault_is_refused(name, make, cause):
    arguments = {"scores": tensor(GIVEN.scores), "bias": tensor(GIVEN.bias), name: make()}
    with pytest.raises(ValueError, match=cause):
        dispatch.route(routing=ROUTING, **arguments)
