"""Renumbered checkpoints in PaddleFormers' stock model classes and in its Trainer."""

from contextlib import nullcontext

import numpy as np
import paddle
import pytest

import paddle_qb as qb
from paddle_qb.checkpoints.biases import inspect_checkpoint
from paddle_qb.checkpoints.numbering import Numbering
from paddle_qb.doctor.renumbered import inspect_numbering
from paddle_qb.integrations import inherited_numbering
from paddle_qb.placement.renumber import renumber
from tests.support.checkpoints import contents, shuffled
from tests.support.families import TINY, model_class, tiny_batch, tiny_data, tiny_model
from tests.support.formers import chosen_experts, make_trainer, unbalance

pytestmark = pytest.mark.slow

GATES = [f"model.layers.{n}.mlp.gate" for n in range(2)]


def as_if_trained(model):
    """Fresh experts add too little to the logits for a wrong one to show."""
    rng = np.random.default_rng(0)
    for name, tensor in model.state_dict().items():
        if ".mlp." in name and tensor.dtype == paddle.float32:
            tensor.set_value((rng.standard_normal(tensor.shape) / 4).astype(np.float32))
    return model


def placement_for(family):
    kinds = (":text", ":vision") if family == "ernie-vl" else ("",)
    names = [gate + kind for gate in GATES for kind in kinds]
    return shuffled(names, num_groups=4 if family in ("deepseek", "glm", "glm-v") else 1)


def logits(model, family):
    """In training mode: in evaluation, PaddleFormers 1.2 mixes up GPT-OSS's routing weights."""
    found = []
    hook = model.lm_head.register_forward_post_hook(lambda _, __, output: found.append(output))
    model.train()
    model(**tiny_batch(family, samples=4))
    hook.remove()
    return np.concatenate(
        [each.numpy() for each in paddle.utils.flatten(found) if each is not None], None
    )


def round_trip(source, placement, folder):
    groups = None if (source / "config.json").exists() else placement.num_groups
    renumber(source, folder / "placed", placement, num_groups=groups)
    renumber(folder / "placed", folder / "back", Numbering())
    assert contents(folder / "back") == contents(source) != contents(folder / "placed")
    return folder / "placed"


@pytest.mark.parametrize("family", ["deepseek", "glm", "qwen3", "ernie", "ernie-vl", "gpt-oss"])
def test_an_exported_model_gives_the_same_logits(family, tmp_path):
    as_if_trained(tiny_model(family)).save_pretrained(str(tmp_path / "source"))
    placed = round_trip(tmp_path / "source", placement_for(family), tmp_path)
    before, after = (
        model_class(family).from_pretrained(str(folder)) for folder in (tmp_path / "source", placed)
    )
    np.testing.assert_allclose(logits(after, family), logits(before, family), atol=1e-5)
    assert inspect_checkpoint(placed)[1]
    if family == "deepseek":
        old, new = (chosen_experts(model).transpose(1, 0, 2) for model in (before, after))
        np.testing.assert_equal(np.sort(Numbering.load(placed).translate(old)), new)


@pytest.mark.parametrize("family", TINY)
def test_a_state_dict_gives_the_same_logits(family, tmp_path):
    model = as_if_trained(tiny_model(family))
    before = logits(model, family)
    paddle.save(model.state_dict(), str(tmp_path / "source" / "model_state.pdparams"))
    placed = round_trip(tmp_path / "source", placement_for(family), tmp_path)
    model.set_state_dict(paddle.load(str(placed / "model_state.pdparams")))
    np.testing.assert_allclose(logits(model, family), before, atol=1e-5)


@pytest.mark.parametrize(
    ("family", "form", "changes"),
    [
        ("deepseek", "flex_checkpoint", {}),
        ("glm", "unified_checkpoint", {"fd_fallback": True}),  # stacked experts
        ("deepseek", "unified_checkpoint", {"hidden_size": 8}),  # a square gate
        ("glm", "sharding_io", {}),
        ("ernie-vl", "flex_checkpoint", {}),
    ],
)
def test_a_job_goes_on_with_the_same_losses(family, form, changes, tmp_path, fleet_for_resuming):
    settings = {"save_checkpoint_format": form, "load_checkpoint_format": form}
    settings |= {"save_strategy": "steps", "save_steps": 4, "max_steps": 8, "learning_rate": 1e-2}
    if form == "sharding_io":
        settings |= {"save_to_hf": False, "convert_from_hf": False}

    def train(name, resume=None):
        model = unbalance(tiny_model(family, **changes))
        trainer = make_trainer(model, tmp_path / name, data=tiny_data(family), **settings)
        callback = qb.install(trainer)
        trainer.train(resume)
        return trainer.history["loss"][-4:], np.array(callback.stats.bias)

    losses, biases = train("first")
    source, placement = tmp_path / "first" / "checkpoint-4", placement_for(family)
    assert inspect_checkpoint(source)[0][-1] == "2 of 2 routing biases are fit to serve"
    new_losses, new_biases = train("second", str(round_trip(source, placement, tmp_path)))
    inherited = Numbering.load(tmp_path / "second" / "checkpoint-8")
    assert list(inherited.layers.values()) == placement.slots.tolist()
    assert not Numbering.load(tmp_path / "first" / "checkpoint-8")
    np.testing.assert_allclose(new_losses, losses, rtol=2e-6)
    np.testing.assert_allclose(
        new_biases, np.take_along_axis(biases, placement.slots, 1), atol=1e-5
    )


def test_a_stock_adapter_follows_its_base(tmp_path):
    base = as_if_trained(tiny_model())
    from paddleformers.peft import LoRAConfig, LoRAModel

    base.save_pretrained(str(tmp_path / "base"))
    base = model_class("deepseek").from_pretrained(str(tmp_path / "base"))
    adapted = LoRAModel(base, LoRAConfig(target_modules=[r".*\.experts\..*_proj"], r=2))
    for name, weight in adapted.named_parameters():
        if "lora_B" in name:
            weight.set_value(paddle.randn(weight.shape) / 8)
    adapted.save_pretrained(str(tmp_path / "adapter"), save_checkpoint_format="unified_checkpoint")
    result = renumber(tmp_path / "base", tmp_path / "placed", placement_for("deepseek"))
    renumber(tmp_path / "adapter", tmp_path / "followed", result.numbering)

    for adapter, fits in ("followed", True), ("adapter", False):
        placed = model_class("deepseek").from_pretrained(str(tmp_path / "placed"))
        model = LoRAModel.from_pretrained(placed, str(tmp_path / adapter))
        assert np.allclose(logits(placed, "deepseek"), logits(base, "deepseek"), atol=1e-5) == fits
        assert inspect_numbering(tmp_path / "placed", tmp_path / adapter)[1] == fits
        model.lora_config.base_model_name_or_path = str(tmp_path / "placed")
        assert inherited_numbering.at_start(model, resumed=None) == result.numbering
        model.mark_only_lora_as_trainable()
        qb.attach(model, observe=True)
        with nullcontext() if fits else pytest.raises(ValueError, match="experts differently"):
            inherited_numbering.at_start(model, resumed=tmp_path / adapter)
    for name, weight in model.named_parameters():  # An adapter of attention fits any numbering.
        weight.stop_gradient = "self_attn" not in name
    assert inherited_numbering.at_start(model, resumed=tmp_path / adapter) == result.numbering


def test_a_numbering_that_cannot_be_read_stops_the_job(tmp_path):
    (tmp_path / "paddle_qb_numbering.json").write_text("{")
    with pytest.raises(ValueError, match="would lose the numbering"):
        inherited_numbering.at_start(paddle.nn.Layer(), resumed=tmp_path)
