import copy

import numpy as np
import paddle
import pytest
from paddle.amp.auto_cast import amp_initialize

import paddle_qb as qb
from tests.support import reference
from tests.support.balancing import counted, state_bytes, step
from tests.support.scores import Gate


@pytest.mark.parametrize(
    ("experts", "top_k", "options", "named"),
    [
        (8, 8, {}, "top_k"),
        (8, 0, {}, "top_k"),
        (8, 2.0, {}, "top_k"),
        (128, 65, {}, "top_k"),
        (4097, 8, {}, "num_experts"),
        (8, 2, {"num_groups": 3}, "num_groups"),
        (8, 2, {"num_groups": 4, "top_groups": 1}, "top_groups"),
        (8, 2, {"num_groups": 2, "top_groups": 3}, "top_groups"),
        (8, 2, {"method": "sign"}, "method"),
        (8, 2, {"num_bins": 100}, "num_bins"),
        (8, 2, {"method": "k3", "num_bins": 0}, "num_bins"),
        (8, 2, {"sequence_parallel": "false"}, "sequence_parallel"),
    ],
)
def test_impossible_routing_is_refused_by_name(experts, top_k, options, named):
    with pytest.raises(ValueError, match=named):
        qb.Balancer(experts, top_k, **options)


@pytest.mark.parametrize(
    ("scores", "cause"),
    [
        (paddle.rand([8, 7]), "num_experts=8"),
        (paddle.ones([2, 8], "int64"), "floating point"),
        (np.ones([2, 8], "f4"), "paddle.Tensor"),
    ],
)
def test_wrong_scores_are_refused(scores, cause):
    with pytest.raises(ValueError, match=cause):
        qb.Balancer(8, 2)(scores)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "float64"])
@pytest.mark.parametrize(("experts", "top_k"), [(3, 2), (257, 8), (896, 16)])
def test_odd_sizes_views_and_dtypes_match_the_reference(experts, top_k, dtype):
    gate, balancer = Gate(experts), qb.Balancer(experts, top_k)
    balancer.bias.set_value(gate.logits(1)[0] / 10)
    view = paddle.to_tensor(gate.scores(21).T.copy()).astype(dtype).transpose([1, 0])
    indices = balancer(view).numpy()
    routed = reference.Routed(indices, *(each.numpy() for each in balancer.counts[:3]))
    expected = reference.route(view.numpy(), balancer.bias.numpy(), balancer.routing)
    reference.assert_same(routed, expected)


def test_negative_scores_stay_in_the_chosen_groups():
    scores = paddle.to_tensor([[-9.0, -1, -8, -7, -3, -2, -4, -5]])
    assert qb.Balancer(8, 3, num_groups=2, top_groups=1)(scores).tolist() == [[5, 4, 6]]


@pytest.mark.parametrize("leading", [[], [5], [2, 3], [2, 0]])
def test_leading_axes_are_kept_and_ties_go_to_the_lower_index(leading):
    indices = qb.Balancer(8, 3)(paddle.ones([*leading, 8]), paddle.ones(leading, "bool"))
    assert (indices.shape, indices.dtype) == ([*leading, 3], paddle.int64)
    assert (indices.numpy() == [0, 1, 2]).all()


@pytest.mark.parametrize(
    "cast",
    [
        lambda model: model.to(dtype="bfloat16"),
        lambda model: model.to(device=paddle.get_device(), dtype="float16"),
        pytest.param(
            lambda model: model.bfloat16(),
            marks=pytest.mark.skipif(
                not paddle.amp.is_bfloat16_supported(), reason="Paddle casts nothing here"
            ),
        ),
        lambda model: amp_initialize([model], "bfloat16", None),
    ],
    ids=["to", "to a device", "bfloat16", "O2"],
)
def test_casting_the_model_leaves_bias_and_counts(cast):
    router = qb.QuantileRouter(16, 8, 2)
    balancer = router.balancer
    balancer.bias.set_value(np.linspace(6.817, 7.063, 8, dtype="f4"))
    router(paddle.randn([300, 16]))
    before, histogram = state_bytes(balancer), balancer.counts.histogram.numpy()
    cast(paddle.nn.Sequential(router))
    assert router.gate.weight.dtype != paddle.float32
    assert state_bytes(balancer) == before
    np.testing.assert_array_equal(balancer.counts.histogram.numpy(), histogram, strict=True)
    router(paddle.randn([300, 16]))
    assert step(router).tokens[0] == 600


def test_the_state_has_no_counts_and_nothing_without_an_axis():
    for method in ("margin", "k3"):
        balancer = qb.Balancer(8, 2, method=method)
        shapes = {name: buffer.shape for name, buffer in balancer.named_buffers()}
        assert shapes == {"bias": [8], "gain": [1], "last_error": [8], "drift": [8], "steps": [1]}
        assert list(balancer.state_dict()) == list(shapes)


def test_a_move_to_where_it_is_keeps_the_addresses():
    balancer = qb.Balancer(8, 2)
    before = [each.data_ptr() for each in (*balancer.buffers(), *balancer.counts)]
    balancer.to(device=paddle.get_device())
    assert [each.data_ptr() for each in (*balancer.buffers(), *balancer.counts)] == before


def test_a_copy_counts_for_itself_even_if_made_in_a_pause():
    balancer = qb.Balancer(8, 2)
    with qb.paused(balancer):
        twin = copy.deepcopy(balancer)
    twin(paddle.rand([5, 8]))
    assert (counted(balancer), counted(twin)) == (0, 5)


def test_sixteen_bit_scores_alone_are_no_cause_for_a_warning(our_warnings):
    qb.Balancer(8, 2)(paddle.rand([4, 8]).astype("bfloat16"))
    assert not our_warnings()


def test_jitter_is_for_training_and_changes_with_the_step():
    balancer, ties = qb.Balancer(8, 1, jitter=True), paddle.full([200, 8], 0.5)
    first = balancer(ties).numpy()
    assert len(np.unique(first)) == 8
    np.testing.assert_array_equal(balancer(ties), first)
    balancer.frozen = True
    step(balancer)
    assert (balancer(ties).numpy() != first).mean() > 0.5
    balancer.eval()
    assert not balancer(ties).numpy().any()


def test_the_bias_may_be_rebound_as_a_parameter():
    with_buffer, original = qb.Balancer(8, 2), qb.Balancer(8, 2)
    original.bias = original.create_parameter([8], is_bias=True)
    with_parameter = copy.deepcopy(original)
    for balancer in (with_buffer, with_parameter):
        balancer(paddle.to_tensor(Gate(8).scores(100)))
        qb.QuantileBalancingCallback().step(balancer)
    assert with_buffer.bias.numpy().any() and not original.bias.numpy().any()
    np.testing.assert_array_equal(with_parameter.bias, with_buffer.bias)
