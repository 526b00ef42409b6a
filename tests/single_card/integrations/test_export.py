"""The export of a balanced model holds the gates and the biases that it was trained with."""

import numpy as np
import paddle
import pytest
from safetensors import deserialize

import paddle_qb as qb
from tests.support.families import model_class, tiny_model
from tests.support.formers import biases, chosen_experts, gates, unbalance

pytestmark = pytest.mark.slow


def exported(model, folder):
    model.save_pretrained(str(folder), save_checkpoint_format="flex_checkpoint")
    return dict(x for file in folder.glob("*.safetensors") for x in deserialize(file.read_bytes()))


def with_large_biases(model):
    for gate in gates(model):
        gate.e_score_correction_bias.set_value(paddle.linspace(5, 5.1, 8))
    return unbalance(model)


def test_glm_4_5v_exports_its_exact_bias_even_after_detach(tmp_path, fleet_for_resuming):
    # With two heads of keys, the framework's own rule cannot split this tiny model's attention.
    model = with_large_biases(tiny_model("glm-v", num_key_value_heads=1))
    qb.attach(model, observe=True)
    stock = exported(model, tmp_path / "stock")
    qb.attach(model)
    qb.detach(model)
    ours = exported(model, tmp_path / "ours")

    names = sorted(name for name in ours if "correction_bias" in name)
    assert [stock[name]["dtype"] for name in names] == ["BF16"] * 2
    assert b"".join(ours[name]["data"] for name in names) == biases(model).tobytes()
    assert ours.keys() == stock.keys()
    assert all(ours[name] == stock[name] for name in ours if ".mlp.gate." not in name)


def test_an_export_routes_as_training_did(tmp_path, fleet_for_resuming):
    model = with_large_biases(tiny_model())
    qb.attach(model)
    assert {each["dtype"] for each in exported(model, tmp_path).values()} == {"F32"}
    qb.detach(model)  # The framework rounds differently, which decides near-ties.
    served = model_class("deepseek").from_pretrained(
        str(tmp_path), config=model.config, load_checkpoint_format="flex_checkpoint"
    )
    served.train()
    np.testing.assert_array_equal(chosen_experts(served), chosen_experts(model))


@pytest.mark.parametrize("rules", ["_gen_inv_aoa_config", "_gen_aoa_config"])
def test_kimi_k2s_rules_lose_only_their_casts_of_the_gate(rules):
    """Its model needs PaddleFleet. A model without export rules runs its import rules backwards."""
    model = paddle.nn.LayerList(gates(tiny_model()))
    from paddleformers.transformers.kimi_k2 import KimiK2Config, modeling

    framework_rules = getattr(modeling.KimiK2ForCausalLM, rules)
    setattr(model, rules, framework_rules)
    qb.attach(model)
    config = KimiK2Config(num_hidden_layers=2, n_routed_experts=2, first_k_dense_replace=1)
    before, after = framework_rules(config), model._gen_inv_aoa_config(config)
    pairs = zip(before["aoa_statements"], after["aoa_statements"], strict=True)
    names = [f"model.layers.1.mlp.gate.{each}" for each in ("weight", "e_score_correction_bias")]
    assert [new for old, new in pairs if new != old] == [f"{name} -> {name}" for name in names]
    assert after.get("aoa_config_reverse", False) == (rules == "_gen_aoa_config")
