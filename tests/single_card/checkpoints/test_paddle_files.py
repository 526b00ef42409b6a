"""Paddle's own files: read without running them, and renumbered with their optimizer state."""

import json
import pickle
from collections import OrderedDict
from pathlib import Path

import ml_dtypes
import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from safetensors.numpy import load_file, save_file

from paddle_qb.checkpoints.biases import inspect_checkpoint
from paddle_qb.checkpoints.paddle_files import saved_in
from paddle_qb.placement.renumber import renumber
from paddle_qb.telemetry.model_record import ModelRecord
from tests.support.checkpoints import configured, shuffled
from tests.support.own_models import losses, new_job, record_of_job

PLACEMENT = shuffled(1, model=ModelRecord({}, "qwen3_moe"))
ORDER = PLACEMENT.slots[0]


def tagged(expert):
    return np.full((2, 3), expert, "f4")


def test_each_ranks_optimizer_goes_by_that_ranks_tensor_names(tmp_path):
    """As `sharding_io` saves two EP ranks, whose first experts are both `linear_0`."""
    source = tmp_path / "source"
    source.mkdir()
    gate = np.arange(24, dtype="f4").reshape(8, 3)
    for rank in range(2):
        names = {f"mlp.experts.{4 * rank + n}.weight": f"linear_{n}.w_0" for n in range(4)}
        weights = {key: tagged(int(key.split(".")[2])) for key in names}
        names["mlp.gate.weight"], weights["mlp.gate.weight"] = "gate_0.w_0", gate
        state = {f"{names[key]}_fp32_master_0_moment1_0": 2 * weights[key] for key in names}
        state["master_weights"] = {names[key]: weights[key].copy() for key in names}
        weights["StructuredToParameterName@@"] = names
        (source / f"model_state.moe0{rank}.pdparams").write_bytes(pickle.dumps(weights, 4))
        (source / f"optimizer.moe0{rank}.pdopt").write_bytes(pickle.dumps(state, 4))
    renumber(source, tmp_path / "placed", PLACEMENT)
    for rank in range(2):
        state = pickle.loads((tmp_path / "placed" / f"optimizer.moe0{rank}.pdopt").read_bytes())
        np.testing.assert_equal(state["gate_0.w_0_fp32_master_0_moment1_0"], 2 * gate[ORDER])
        for n, old in enumerate(ORDER[4 * rank :][:4]):
            np.testing.assert_equal(state["master_weights"][f"linear_{n}.w_0"], tagged(old))


def test_an_optimizer_needs_a_table_of_its_tensor_names(tmp_path):
    model, optimizer = new_job()
    losses(model, optimizer, range(1))
    source, state = tmp_path / "source", model.state_dict()
    paddle.save(optimizer.state_dict(), str(source / "optimizer.shard00.pdopt"))
    save_file({key: value.numpy() for key, value in state.items()}, source / "model.safetensors")
    with pytest.raises(ValueError, match=r"does not say which parameter .* --leave-out"):
        renumber(source, tmp_path / "placed", PLACEMENT)

    table = {"structure_name_mapping": {key: value.name for key, value in state.items()}}
    (source / "model_meta.json").write_text(json.dumps({"sharding_metas": {"tp00_pp00": table}}))
    renumber(source, tmp_path / "placed", PLACEMENT, model=record_of_job(model), gate_axis=1)
    found = paddle.load(str(tmp_path / "placed" / "optimizer.shard00.pdopt"))
    new, old = (f"{model.moe.experts[int(n)].weight.name}_moment1_0" for n in (0, ORDER[0]))
    np.testing.assert_equal(found[new].numpy(), optimizer.state_dict()[old].numpy())


@pytest.mark.parametrize("form", ["safetensors", "flex"])
def test_state_under_other_names_does_not_stay_behind(form, tmp_path):
    model, optimizer = new_job()
    losses(model, optimizer, range(1))
    source, state = tmp_path / "source", optimizer.state_dict()
    paddle.save(model.state_dict(), str(source / "model.pdparams"))
    if form == "flex":
        dist.save_state_dict(state, str(source))
    else:
        save_file({"state.0.exp_avg": tagged(0)}, source / "optimizer.safetensors")
    with pytest.raises(ValueError, match="does not say which parameter"):
        renumber(source, tmp_path / "placed", PLACEMENT)


def test_a_unified_checkpoints_master_weights_follow_in_their_own_layout(tmp_path):
    source, gate = tmp_path / "source", np.arange(24, dtype="f4").reshape(8, 3)
    source.mkdir()
    experts = {f"mlp.experts.{n}.weight": tagged(n) for n in range(8)}
    save_file(experts | {"mlp.gate.weight": gate}, source / "model-00001.safetensors")
    masters = experts | {"mlp.gate.weight": gate.T.copy()}
    save_file(masters, source / "master_weights-00001.safetensors")
    renumber(source, tmp_path / "placed", PLACEMENT)
    found = load_file(tmp_path / "placed" / "master_weights-00001.safetensors")
    np.testing.assert_equal(found["mlp.gate.weight"], gate[ORDER].T)
    np.testing.assert_equal(found["mlp.experts.0.weight"], tagged(ORDER[0]))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int64", "bool"])
@pytest.mark.parametrize("shape", [[], [3, 2], [300, 200]])
def test_a_tensor_is_read_as_paddle_saved_it(dtype, shape, tmp_path):
    tensor = (paddle.randn(shape) * 9).astype(dtype)
    nested = OrderedDict(step=3, inner={"a": tensor, "b": [tensor.t() if shape else tensor]})
    paddle.save(nested, str(tmp_path / "file.pdparams"))
    first, second = saved_in(tmp_path / "file.pdparams").tensors
    assert (first.name, second.name) == ("inner.a", "inner.b.0")
    expected = tensor.astype("float64").numpy()
    np.testing.assert_equal(first.read().astype("f8"), expected)
    np.testing.assert_equal(second.read().astype("f8"), expected.T)


def test_transposed_tensors_are_renumbered(tmp_path):
    stack, gate = paddle.randn([3, 2, 8]).transpose([2, 1, 0]), paddle.randn([3, 8]).t()
    paddle.save({"experts.down_proj": stack, "gate.weight": gate}, str(tmp_path / "model.pdparams"))
    renumber(tmp_path / "model.pdparams", tmp_path / "placed", PLACEMENT)
    found = paddle.load(str(tmp_path / "placed" / "model.pdparams"), return_numpy=True)
    assert found["experts.down_proj"].flags.f_contiguous
    expected = {"experts.down_proj": stack.numpy()[ORDER], "gate.weight": gate.numpy()[ORDER]}
    np.testing.assert_equal(found, expected)


@pytest.mark.parametrize("safetensors", [False, True])
@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_a_pdparams_file_may_be_a_pickle_or_safetensors(safetensors, dtype, tmp_path):
    stack, bias = paddle.randn([8, 3, 2]).astype(dtype), paddle.randn([8])
    state = {
        "experts.down_proj": stack,
        "gate.weight": paddle.randn([3, 8]),
        "gate.e_score_correction_bias": bias,
    }
    file = configured(tmp_path) / "model.pdparams"
    paddle.save(state, str(file), safetensors=safetensors)
    assert inspect_checkpoint(file) == (["1 of 1 routing biases are fit to serve"], True)
    renumber(file, tmp_path / "placed", PLACEMENT)
    found = {each.name: each.read() for each in saved_in(tmp_path / "placed" / file.name).tensors}
    assert found["experts.down_proj"].tobytes() == stack.numpy()[ORDER].tobytes()
    np.testing.assert_equal(found["gate.e_score_correction_bias"], bias.numpy()[ORDER])


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn])
def test_an_array_may_have_one_of_the_types_that_paddleformers_adds(dtype, tmp_path):
    array = np.arange(6).astype(dtype)
    (tmp_path / "model.pdparams").write_bytes(pickle.dumps({"a": array}, 4))
    assert saved_in(tmp_path / "model.pdparams").tensors[0].read().tobytes() == array.tobytes()


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_nothing_that_a_pickle_names_is_run(tmp_path):
    content = {"gate.e_score_correction_bias": np.ones(4, "f4"), "hook": Touches(tmp_path / "ran")}
    (configured(tmp_path) / "model.pdparams").write_bytes(pickle.dumps(content, 4))
    assert inspect_checkpoint(tmp_path)[1]
    assert not (tmp_path / "ran").exists()


WHOLE = pickle.dumps({"gate.e_score_correction_bias": np.ones(400, "f4")}, 4)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (WHOLE[:-100], "cut short"),
        (b"", "cut short"),
        (b"PK\x03\x04" + bytes(30), "not saved by Paddle"),
        (pickle.dumps({"a": np.ones(4)}, 2), "protocol is 2"),
    ],
    ids=["cut", "empty", "zip", "protocol 2"],
)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(content, cause, tmp_path):
    (tmp_path / "model.pdparams").write_bytes(content)
    with pytest.raises(ValueError, match=rf"model\.pdparams.*{cause}"):
        inspect_checkpoint(tmp_path)


def test_a_flex_checkpoint_needs_each_ranks_file(tmp_path):
    dist.save_state_dict(new_job()[0].state_dict(), str(tmp_path / "source" / "model_state"))
    with pytest.raises(ValueError, match="cannot be left out"):
        renumber(
            tmp_path / "source",
            tmp_path / "placed",
            PLACEMENT,
            model=record_of_job(new_job()[0]),
            leave_out=["*.distcp"],
        )
    (tmp_path / "source" / "model_state" / "0_0.distcp").unlink()
    with pytest.raises(ValueError, match=r"0_0\.distcp does not exist"):
        renumber(tmp_path / "source", tmp_path / "placed", PLACEMENT)
