"""A stand-in for PaddleFleet's GPTModel: a pipeline that saves its layers under other names."""

from types import SimpleNamespace

import numpy as np
import paddle
import pytest

import paddle_qb as qb
from paddle_qb.checkpoints.numbering import Numbering
from paddle_qb.placement.renumber import renumber
from paddle_qb.telemetry.model_record import read_stages, whole_model
from tests.support.checkpoints import shuffled
from tests.support.fleet_router import EXPERTS, HIDDEN, hidden_states, make_router, set_bias

IDS = paddle.to_tensor(np.random.default_rng(0).integers(1, 16, (1, 64)))
TIE = "mtp_reuse_transformer"


class Layer(paddle.nn.Layer):
    def __init__(self, seed, **router):
        super().__init__()
        self.mlp = mlp = paddle.nn.Layer()
        mlp.gate = make_router(seed=seed, topk_method="noaux_tc", **router)
        if not mlp.gate.is_hash_layer:
            set_bias(mlp.gate, np.random.default_rng(seed).random(EXPERTS) / 4)
        mlp.grouped_gemm_experts = experts = paddle.nn.Layer()
        experts.weight1 = experts.create_parameter([EXPERTS, HIDDEN, 4])
        experts.weight2 = experts.create_parameter([EXPERTS, 4, HIDDEN])

    def forward(self, hidden):
        _, weights, indices = self.mlp.gate(hidden, input_ids=IDS)
        experts = self.mlp.grouped_gemm_experts
        outputs = (hidden @ experts.weight1).tanh() @ experts.weight2
        chosen = outputs.transpose([1, 0, 2]).take_along_axis(indices.unsqueeze(-1), 1)
        return hidden + (chosen * weights.unsqueeze(-1)).sum(1)


class Pipeline(paddle.nn.Layer):
    """After the embedding and an empty layer: a hash layer, two others, and an MTP layer.

    As under `mtp_shared_last_layer`, that has the last layer's parameters, but its own buffers.
    """

    def __init__(self, model_type, **router):
        super().__init__()
        paddle.seed(0)
        self.config = SimpleNamespace(model_type=model_type, num_empty_layers_add_in_head=1)
        self.shared_layers = paddle.nn.LayerDict({TIE: Layer(2, **router)})
        self.add_sublayer("2", Layer(0, moe_n_hash_layers=1))
        self.add_sublayer("3", Layer(1, **router))
        mtp = self.add_sublayer("5", paddle.nn.Layer())
        mtp.transformer_layer = Layer(3, **router)
        for name, weight in self.shared_layers[TIE].named_parameters():
            path, _, leaf = name.rpartition(".")
            dict(mtp.transformer_layer.named_sublayers())[path].add_parameter(leaf, weight)
        self._pp_to_single_mapping = None

    def _set_pipeline_name_mapping(self):
        prefixes = {"2": 1, "3": 2, f"shared_layers.{TIE}": 3, "5": 4}
        self._pp_to_single_mapping = {
            key: f"model.layers.{number}{key.removeprefix(prefix)}"
            for key in self.state_dict()
            for prefix, number in prefixes.items()
            if key.startswith(f"{prefix}.")
        }

    def forward(self, hidden):
        mtp = self._sub_layers["5"].transformer_layer
        for layer in self._sub_layers["2"], self._sub_layers["3"], self.shared_layers[TIE], mtp:
            hidden = layer(hidden)
        return hidden


@pytest.mark.parametrize("groups", [1, 4])
@pytest.mark.parametrize("model_type", ["deepseek_v4", "newcomer"])
def test_a_run_records_what_renumbering_needs(model_type, groups, tmp_path):
    model = Pipeline(model_type, n_group=groups, topk_group=max(groups // 2, 1))
    hidden = hidden_states(64)
    qb.attach(model, observe=True)
    callback = qb.QuantileBalancingCallback(log_dir=tmp_path / "run")
    before = model(hidden).numpy()
    callback.step(model)
    callback.close()

    record = whole_model(read_stages(tmp_path / "run").values())
    names = [f"model.layers.{path}.mlp.gate" for path in ("0", "1", "2", "3.transformer_layer")]
    assert {name: each.tie for name, each in record.routers.items()} == dict(
        zip(names, [None, None, TIE, TIE], strict=True)
    )
    assert (record.hash_layers, record.empty_layers) == (names[:1], 1)

    saved_as = model._pp_to_single_mapping
    state = {saved_as[key]: tensor for key, tensor in model.state_dict().items()}
    paddle.save(state, str(tmp_path / "source" / "model_state.pdparams"))
    with pytest.raises(ValueError, match="share their weights"):
        renumber(tmp_path / "source", tmp_path / "out", shuffled(names, 8, groups, model=record))
    placement = shuffled(names[:3], 8, groups, model=record)
    renumber(tmp_path / "source", tmp_path / "out", placement)
    rows = list(Numbering.load(tmp_path / "out").layers.values())
    assert rows == placement.slots[[0, 1, 2, 2]].tolist()
    state = paddle.load(str(tmp_path / "out" / "model_state.pdparams"))
    model.set_state_dict({key: state[name] for key, name in saved_as.items()})
    np.testing.assert_allclose(model(hidden).numpy(), before, atol=1e-5)
