"""Padding in PaddleFormers' sub-batches, caches and float masks."""

import contextlib

import numpy as np
import paddle
import pytest

import paddle_qb as qb
from examples.tiny_paddleformers import PAD
from paddle_qb.balance.discovery import routed_layers
from tests.support.balancing import step
from tests.support.families import in_sub_batches, tiny_batch, tiny_model, watching_choices
from tests.support.formers import token_ids, unbalance

pytestmark = pytest.mark.slow
REAL = np.arange(32) < np.array([[20], [9], [2], [1]])


def padded_ids():
    return token_ids(4).masked_fill(paddle.to_tensor(~REAL), PAD)


def loads_of(choices):
    return [np.bincount(each[REAL.ravel()].ravel(), minlength=8) for each in choices]


@pytest.mark.parametrize(
    ("family", "observe"), [("deepseek", False), ("deepseek", True), ("glm", True), ("qwen3", True)]
)
def test_padding_is_not_counted_in_sub_batches(family, observe):
    with watching_choices(family) as choices:
        unbalance(tiny_model(family))(padded_ids())
    model = in_sub_batches(unbalance(tiny_model(family)))
    qb.attach(model, observe=observe)
    model(padded_ids())[0].sum().backward()
    stats = qb.QuantileBalancingCallback(log_every=1).step(model)
    assert stats.tokens.tolist() == [32, 32] and len(stats.micro_batches[0]) == 4
    np.testing.assert_array_equal(stats.load, loads_of(choices))


@pytest.mark.parametrize("family", ["ernie", "ernie-pretrain"])
@pytest.mark.parametrize("records", [False, True])
def test_ernies_micro_batches_include_the_padding_that_it_dispatches(family, records):
    model = unbalance(tiny_model(family))
    qb.attach(model, observe=True)
    layers = routed_layers(model).values()
    for layer in layers:
        layer.expert_group = "any"  # ERNIE's blocks need GPUs for a real one.
    recording = qb.record_routes(model) if records else contextlib.nullcontext()
    with recording, watching_choices(family) as choices:
        model(padded_ids(), labels=token_ids(4))
    for layer, chosen, real in zip(layers, choices, loads_of(choices), strict=True):
        np.testing.assert_array_equal(layer.counts.load, real)
        dispatched = np.bincount(chosen.ravel(), minlength=8)
        np.testing.assert_array_equal(layer.counts.micro_batches[0], dispatched)


def test_a_block_that_cuts_its_tokens_in_an_unknown_way_is_refused():
    model = tiny_model()
    qb.attach(model)
    block = model.model.layers[0].mlp
    block.forward = lambda hidden: paddle.concat(
        [type(block).forward(block, part) for part in hidden.split(2)]
    )
    with pytest.raises(ValueError, match=r"cannot keep padding out.*64 rows.*\[4, 32\]"):
        model(padded_ids())
    assert step(model).tokens.tolist() == [0, 0]


@pytest.mark.parametrize("family", ["qwen3-next", "ernie-vl"])
@pytest.mark.parametrize("is_additive", [False, True])
def test_a_float_mask_that_reaches_the_attention_as_it_is_may_be_of_either_kind(
    family, is_additive
):
    """PaddleFormers' collator makes such masks of 0 and 1."""
    seen = np.tril(REAL[:, None, None, :] & REAL[:, None, :, None]).astype("float32")
    model, mask = tiny_model(family), (seen - 1) * 1e6 if is_additive else seen
    qb.attach(model, observe=True)
    model(**tiny_batch(family, 4), attention_mask=paddle.to_tensor(mask))
    assert step(model).tokens.sum() == 2 * 32


def test_an_additive_mask_of_two_axes_is_refused_but_one_of_0_and_1_is_not():
    model, mask = tiny_model(), paddle.to_tensor(REAL.astype("float32"))
    qb.attach(model, observe=True)
    with pytest.raises(ValueError, match=r"mask holds -10000.*mask == 0"):
        model(token_ids(4), attention_mask=(mask - 1) * 1e4)
    model(token_ids(4), attention_mask=mask)
    assert step(model).tokens.tolist() == [32, 32]


def test_a_mask_that_also_covers_the_cache_is_read_from_its_end():
    model = tiny_model("qwen3", use_cache=True)
    model.eval()
    qb.attach(model, observe=True)
    ids, mask = token_ids(2), paddle.to_tensor([[0, 1, 1, 1], [1, 1, 1, 0]])
    cache = model(ids[:, :3], attention_mask=mask[:, :3], return_dict=True).past_key_values
    assert step(model).tokens.tolist() == [5, 5]
    model(ids[:, 3:4], attention_mask=mask, past_key_values=cache)
    assert step(model).tokens.tolist() == [1, 1]
