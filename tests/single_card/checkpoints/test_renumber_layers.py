"""Which block gets which row of a placement, and blocks that must get the same."""

import numpy as np
import pytest

from paddle_qb.checkpoints.numbering import Numbering
from paddle_qb.telemetry.model_record import ModelRecord, RouterRecord
from tests.support.checkpoints import (
    BLOCK,
    EXPERTS,
    QWEN,
    block,
    refusal,
    renumbered,
    shuffled,
    values,
)


def layers(*numbers, wrapped=()):
    """`wrapped` are PaddleFleet's MTP layers."""
    tensors = {}
    for number in numbers:
        tensors |= block(f"model.layers.{number}{'.transformer_layer' * (number in wrapped)}.mlp")
    return tensors


def orders_in(found, tensors):
    """Of each gate, in the order of the layers."""
    gates = [name for name in tensors if name.endswith("gate.weight")]
    return [[tensors[gate].tolist().index(row) for row in found[gate].tolist()] for gate in gates]


AS_BEFORE = list(range(EXPERTS))


@pytest.mark.parametrize(
    ("names", "layers"),
    [
        (["model.layers.10.mlp.gate", "model.layers.2.mlp.gate"], [10, 2]),
        (["_layers.language_model.layers.10.block_sparse_moe.gate"], [10]),
        (["11.mlp.gate", "3.mlp.gate"], [10, 2]),
        (["stage 0: layers.0.mlp.gate", "stage 1: layers.0.mlp.gate"], [2, 10]),
        (["layers.0", "layers.1", "layers.2"], [2, 10, 11]),
        (["lower.router", "inner.router"], [2, 10]),
    ],
    ids=["paths", "numbers", "a pipeline without MTP", "stages", "positions, with MTP", "words"],
)
def test_a_runs_routers_find_their_blocks(names, layers, tmp_path):
    tensors = {}
    for number in (2, 10, 11):
        tensors |= block(f"model.layers.{number}.mlp")
    placement = shuffled(names)
    found = renumbered(tmp_path, tensors, placement, QWEN | {"num_hidden_layers": 11})
    orders = dict(zip(layers, placement.slots, strict=True))
    for number in (2, 10, 11):
        gate = f"model.layers.{number}.mlp.gate.weight"
        np.testing.assert_equal(found[gate], tensors[gate][orders.get(number, slice(None))])


HASHED = {"model.layers.0.mlp.gate.tid2eid": np.zeros((4, 2), np.int64)}
THREE = QWEN | {"num_hidden_layers": 3}
UNNAMED = shuffled(["1.mlp.gate", "2.mlp.gate", "3.mlp.gate"])


def test_a_pipelines_places_are_not_counted_off_where_two_readings_fit(tmp_path):
    assert "do not say which" in refusal(tmp_path, layers(0, 1, 2, 3) | HASHED, UNNAMED, THREE)


def test_an_idle_mtp_layer_does_not_make_the_others_land_late(tmp_path):
    tensors = layers(0, 1, 2, 3, wrapped=[3]) | HASHED
    found = renumbered(tmp_path, tensors, UNNAMED, THREE)
    assert orders_in(found, tensors) == [*UNNAMED.slots.tolist(), AS_BEFORE]


@pytest.mark.parametrize("first", [0, 2], ids=["the hub's numbers", "PaddleFleet's numbers"])
def test_empty_layers_at_the_head_shift_nothing(first, tmp_path):
    tensors = layers(first + 1, first + 2) | {f"model.layers.{first}.mlp.up_proj.weight": values(2)}
    model = ModelRecord({}, "qwen3_moe", empty_layers=2)
    placement = shuffled(["model.layers.1.mlp.gate", "model.layers.2.mlp.gate"], model=model)
    found = renumbered(tmp_path, tensors, placement, None)
    assert orders_in(found, tensors) == placement.slots.tolist()
    assert [*Numbering.load(tmp_path / "placed").layers] == [f"model.layers.{n}.mlp" for n in "12"]


@pytest.mark.parametrize("stored", [{}, block("mtp.layers.0.mlp")], ids=["dropped", "apart"])
def test_an_mtp_layer_may_be_stored_otherwise_than_the_job_holds_it(stored, tmp_path):
    tensors = layers(0) | stored
    placement = shuffled([f"{BLOCK}.gate", "model.layers.1.transformer_layer.mlp.gate"])
    found = renumbered(tmp_path, tensors, placement)
    assert orders_in(found, tensors) == placement.slots.tolist()[: 1 + bool(stored)]


GATES = [f"model.layers.{path}.mlp.gate" for path in ("0", "1", "2.transformer_layer")]
TIED = ModelRecord({name: RouterRecord(name, tie=None if "0" in name else "a") for name in GATES})


def tied_by(evidence):
    """Tensors, a config and a record, of which one ties the last of two layers to an MTP layer."""
    tensors = layers(0, 1, 2, wrapped=[2])
    if evidence == "equal weights":
        tensors[f"{GATES[2]}.weight"] = tensors[f"{GATES[1]}.weight"]
    config = QWEN | {"num_hidden_layers": 2, "mtp_shared_last_layer": evidence == "the config"}
    return tensors, config, TIED if evidence == "the run" else None


@pytest.mark.parametrize("evidence", ["the config", "the run", "equal weights"])
def test_tied_layers_get_one_order(evidence, tmp_path):
    tensors, config, model = tied_by(evidence)
    assert "share their weights" in refusal(tmp_path, tensors, shuffled(GATES, model=model), config)
    placement = shuffled(GATES[:2], model=model)
    found = renumbered(tmp_path, tensors, placement, config)
    assert orders_in(found, tensors) == placement.slots[[0, 1, 1]].tolist()


def test_mtp_layers_that_are_stored_once_still_move_their_own_biases(tmp_path):
    bias = "model.layers.2.transformer_layer.mlp.gate.e_score_correction_bias"
    tensors = layers(0, 1, wrapped=[1]) | {bias: values(8)}
    placement = shuffled([GATES[0], "model.layers.1.transformer_layer.mlp.gate"])
    assert "no experts" in refusal(tmp_path, tensors, placement)
    found = renumbered(tmp_path, tensors, placement, QWEN | {"mtp_shared_weights": True})
    np.testing.assert_equal(found[bias], tensors[bias][placement.slots[1]])
