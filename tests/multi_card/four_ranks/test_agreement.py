"""Ranks whose routers differ all get one error, before the first sum."""

import numpy as np
import paddle
import paddle.distributed as dist
import pytest

import paddle_qb as qb
from tests.support.balancing import step
from tests.support.ranks import from_every_rank, watched_all_reduces


def model_of(*names, experts=8, top_k=2, **options):
    return paddle.nn.LayerDict({name: qb.Balancer(experts, top_k, **options) for name in names})


def with_state(key, value):
    model = model_of("a", "b")
    getattr(model["b"], key)[0] = value
    return model


# What the third rank builds in place of `model_of("a", "b")`, and what the error must name.
DIFFERENCES = {
    "one router more": (lambda: model_of("a", "b", "c"), "number of routers is 2 .* and 3"),
    "no router": (model_of, "number of routers is 2 .* and 0"),
    "order": (lambda: model_of("b", "a"), "router 1 is 'a' .* and 'b'"),
    "experts": (lambda: model_of("a", "b", experts=16), "num_experts of a is 8 .* and 16"),
    "k": (lambda: model_of("a", "b", top_k=3), "top_k of a is 2 .* and 3"),
    "method": (lambda: model_of("a", "b", method="k3"), "method of a is 'margin' .* and 'k3'"),
    "groups": (lambda: model_of("a", "b", num_groups=2), "num_groups of a is 1 .* and 2"),
    "bias": (lambda: with_state("bias", 0.01), "bias of b"),
    "NaN": (lambda: with_state("bias", np.nan), "bias of b"),
    "gain": (lambda: with_state("gain", 0.5), "gain of b"),
    "steps": (lambda: with_state("steps", 9), "steps of b is 0 .* and 9"),
}


@pytest.mark.parametrize("difference", DIFFERENCES)
def test_each_difference_is_the_same_error_on_every_rank(difference):
    build, named = DIFFERENCES[difference]
    model = build() if dist.get_rank() == 2 else model_of("a", "b")
    with watched_all_reduces() as sums, pytest.raises(ValueError, match=named) as error:
        step(model)
    assert sums == []
    assert str(error.value).endswith("on rank 2")
    assert from_every_rank(str(error.value)) == [str(error.value)] * 4


def test_ranks_must_cap_their_updates_alike():
    callback = qb.QuantileBalancingCallback(max_rerouted=0.1 if dist.get_rank() else None)
    with pytest.raises(ValueError, match="max_rerouted is None on rank 0"):
        callback.step(model_of("a"))


def test_ranks_compare_once_even_if_one_of_them_builds_another_router(monkeypatch):
    model, callback = model_of("a"), qb.QuantileBalancingCallback()
    callback.step(model)
    if dist.get_rank() == 0:
        qb.Balancer(8, 2)
    monkeypatch.setattr(dist, "all_gather_object", lambda *_, **__: pytest.fail("compared again"))
    model["a"](paddle.rand([5, 8]))
    assert callback.step(model).tokens.tolist() == [20]


def test_a_bias_that_one_rank_loads_later_is_an_error_on_every_rank():
    model, callback = model_of("a", "b"), qb.QuantileBalancingCallback()
    callback.step(model)
    if dist.get_rank() == 0:
        model["b"].bias.set_value(paddle.linspace(0, 0.1, 8))
    callback.step(model)
    with pytest.raises(ValueError, match="no longer hold the same bias for b"):
        callback.close()


def test_ranks_that_parted_go_on_once_all_have_loaded_one_checkpoint():
    model, callback = model_of("a"), qb.QuantileBalancingCallback()
    callback.step(model)
    model["a"].bias[0] = dist.get_rank() ** 2
    callback.step(model)
    with pytest.raises(ValueError, match="no longer hold the same bias"):
        callback.close()
    model.set_state_dict(model_of("a").state_dict())
    model["a"](paddle.rand([5, 8]))
    assert callback.step(model).tokens.tolist() == [20]


@pytest.mark.parametrize(("taken", "loaded"), [(3, 1), (2, 3)])
def test_a_rank_that_alone_rolls_back_does_not_part_the_ep_groups_log_steps(taken, loaded):
    model, callback = model_of("a"), qb.QuantileBalancingCallback(log_every=4)
    model["a"].routed_layer.expert_group = dist.get_group()
    for _ in range(taken):
        callback.step(model)
    if dist.get_rank() == 0:
        model.set_state_dict(model.state_dict() | {"a.steps": paddle.to_tensor([loaded])})
    with watched_all_reduces() as sums, pytest.raises(ValueError, match="same step count"):
        callback.step(model)
        callback.close()
    assert len(sums) == 2
