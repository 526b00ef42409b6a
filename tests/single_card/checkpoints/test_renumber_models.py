"""Renumbered checkpoints in PaddleFormers' stock model classes and in its Trainer."""

import sys
from contextlib import nullcontext

import numpy as np
import paddle
import pytest

import paddle_qb as qb
from paddle_qb.checkpoints import model_config
from paddle_qb.checkpoints.biases import inspect_checkpoint
from paddle_qb.checkpoints.layouts import LAYOUTS
from paddle_qb.checkpoints.numbering import Numbering
from paddle_qb.doctor.renumbered import inspect_numbering
from paddle_qb.integrations import inherited_numbering
from paddle_qb.placement import Placement
from paddle_qb.placement.renumber import renumber
from paddle_qb.telemetry.model_record import ORIGINAL, read_stages, whole_model
from tests.support.checkpoints import ORDER, contents, restored, shuffled
from tests.support.families import TINY, model_class, tiny_batch, tiny_data, tiny_model
from tests.support.formers import chosen_experts, make_trainer, unbalance
from tests.support.own_models import record_of_job

pytestmark = pytest.mark.slow

GROUPED = ("deepseek", "glm", "glm-v")
GATES = [f"model.layers.{n}.mlp.gate" for n in range(2)]


def as_if_trained(model):
    """Fresh experts add too little to the logits for a wrong one to show."""
    rng = np.random.default_rng(0)
    for name, tensor in model.state_dict().items():
        if ".mlp." in name and tensor.dtype == paddle.float32:
            tensor.set_value((rng.standard_normal(tensor.shape) / 4).astype(np.float32))
    return model


def placement_for(family, model=None, num_groups=None):
    kinds = (":text", ":vision") if family == "ernie-vl" else ("",)
    names = [gate + kind for gate in GATES for kind in kinds]
    groups = num_groups or (4 if family in GROUPED else 1)
    return shuffled(names, num_groups=groups, model=model)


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


def model_of(run):
    return whole_model(read_stages(run).values())


def round_trip(source, placement, folder, **options):
    renumber(source, folder / "placed", placement, **options)
    renumber(folder / "placed", folder / "back", Numbering())
    assert restored(folder / "back") == restored(source) != contents(folder / "placed")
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


def with_config(model, folder):
    model.config.save_pretrained(str(folder))
    paddle.save(model.state_dict(), str(folder / "model_state.pdparams"))
    return folder


@pytest.mark.parametrize(
    ("family", "changes", "groups"),
    [
        *((family, {}, None) for family in TINY),
        *((family, {"n_group": 1, "topk_group": 1}, 1) for family in GROUPED),
        *((family, {"hidden_size": 8}, None) for family in ("deepseek", "glm", "ernie", "gpt-oss")),
    ],
    ids=str,
)
def test_a_state_dict_gives_the_same_logits(family, changes, groups, tmp_path):
    model = as_if_trained(tiny_model(family, **changes))
    before, source = logits(model, family), with_config(model, tmp_path / "source")
    placement = placement_for(family, num_groups=groups)
    if placement.num_groups > 1:
        with pytest.raises(ValueError, match="splits the"):
            renumber(source, tmp_path / "split", placement_for(family, num_groups=1))
    placed = round_trip(source, placement, tmp_path)
    model.set_state_dict(paddle.load(str(placed / "model_state.pdparams")))
    np.testing.assert_allclose(logits(model, family), before, atol=1e-5)


# Without a bias, ernie_pretrain orders exact ties by index, which its stand-in op does not.
@pytest.mark.parametrize(("family", "has_bias"), [("ernie", False), ("ernie-pretrain", True)])
def test_ernies_experts_move_only_within_their_groups(family, has_bias, tmp_path):
    model = as_if_trained(tiny_model(family, moe_group_experts=True, moe_use_aux_free=has_bias))
    before, source = logits(model, family), with_config(model, tmp_path / "source")
    qb.attach(model, observe=True)
    # ERNIE 4.5 leaves the setting out of the config that it saves, so only the run knows.
    record = record_of_job(model) if family == "ernie" else None
    for order, cause in (ORDER, "splits the 2"), ([4, 5, 6, 7, 0, 1, 2, 3], "only within a group"):
        with pytest.raises(ValueError, match=cause):
            renumber(source, tmp_path / "out", Placement([order] * 2, 2), model=record)
    placed = round_trip(
        source, Placement([[3, 0, 2, 1, 5, 7, 6, 4]] * 2, 2, model=record), tmp_path
    )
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
        callback = qb.install(trainer, log_dir=tmp_path / f"{name} log")
        trainer.train(resume)
        trainer.save_model(str(tmp_path / f"{name} export"))
        return trainer.history["loss"][-4:], np.array(callback.stats.bias)

    losses, biases = train("first")
    source, record = tmp_path / "first" / "checkpoint-4", model_of(tmp_path / "first log")
    placement = placement_for(family, record)
    assert (
        inspect_checkpoint(source, model=record)[0][-1] == "2 of 2 routing biases are fit to serve"
    )
    new_losses, new_biases = train("second", str(round_trip(source, placement, tmp_path)))
    inherited = Numbering.load(tmp_path / "second" / "checkpoint-8")
    assert list(inherited.layers.values()) == placement.slots.tolist()
    assert Numbering.load(tmp_path / "second export") == inherited
    assert (record.numbering, model_of(tmp_path / "second log").numbering) == (
        ORIGINAL,
        inherited.digest,
    )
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
        inherited_numbering.at_start(model, resumed=None)
        assert inherited_numbering.of_model(model) == result.numbering
        model.mark_only_lora_as_trainable()
        qb.attach(model, observe=True)
        with nullcontext() if fits else pytest.raises(ValueError, match="experts differently"):
            inherited_numbering.at_start(model, resumed=tmp_path / adapter)
    for name, weight in model.named_parameters():  # An adapter of attention fits any numbering.
        weight.stop_gradient = "self_attn" not in name
    inherited_numbering.at_start(model, resumed=tmp_path / adapter)
    assert inherited_numbering.of_model(model) == result.numbering


def test_an_adapter_of_a_gate_follows_whatever_its_rank(tmp_path):
    base = as_if_trained(tiny_model("qwen3"))
    from paddleformers.peft import LoRAConfig, LoRAModel

    base.save_pretrained(str(tmp_path / "base"))
    adapted = as_if_trained(LoRAModel(base, LoRAConfig(target_modules=[r".*mlp\.gate"], r=8)))
    adapted.save_pretrained(str(tmp_path / "adapter"))
    result = renumber(tmp_path / "base", tmp_path / "placed", placement_for("qwen3"))
    renumber(tmp_path / "adapter", tmp_path / "followed", result.numbering)
    found = []
    for model, adapter in ("base", "adapter"), ("placed", "followed"), ("placed", "adapter"):
        loaded = model_class("qwen3").from_pretrained(str(tmp_path / model))
        LoRAModel.from_pretrained(loaded, str(tmp_path / adapter))
        found.append(logits(loaded, "qwen3"))
    assert [np.allclose(each, found[0], atol=1e-5) for each in found[1:]] == [True, False]


@pytest.mark.parametrize("installed", [False, True], ids=["stock", "with paddle_qb"])
@pytest.mark.parametrize("form", ["flex_checkpoint", "unified_checkpoint"])
def test_the_numbering_travels_with_the_model(form, installed, tmp_path):
    as_if_trained(tiny_model()).save_pretrained(str(tmp_path / "base"))
    placement = placement_for("deepseek")
    numbering = renumber(tmp_path / "base", tmp_path / "placed", placement).numbering
    model = model_class("deepseek").from_pretrained(str(tmp_path / "placed"))
    settings = {"save_checkpoint_format": form, "save_strategy": "steps", "save_steps": 1}
    trainer = make_trainer(model, tmp_path / "job", max_steps=1, **settings)
    if installed:
        qb.install(trainer, observe=True, log_dir=tmp_path / "log")
    trainer.train()
    model.save_pretrained(str(tmp_path / "export"))

    assert Numbering.load(tmp_path / "export") == numbering
    assert not installed or model_of(tmp_path / "log").numbering == numbering.digest
    # A stock flex checkpoint has no config, and is not renumbered without its model's.
    config = None if installed or form != "flex_checkpoint" else tmp_path / "placed" / "config.json"
    for later in (tmp_path / "export", tmp_path / "job" / "checkpoint-1"):
        with pytest.raises(ValueError, match="has this placement already"):
            renumber(later, tmp_path / "twice", placement, config=config)


def test_going_back_to_an_original_checkpoint_gives_the_original_numbers(tmp_path):
    original, callback = as_if_trained(tiny_model()), qb.QuantileBalancingCallback()
    original.save_pretrained(str(tmp_path / "base"))
    callback.save_state(original, tmp_path / "earlier")
    renumber(tmp_path / "base", tmp_path / "placed", placement_for("deepseek"))
    model = model_class("deepseek").from_pretrained(str(tmp_path / "placed"))
    callback.load_state(model, tmp_path / "earlier")
    model.save_pretrained(str(tmp_path / "later"))
    assert not Numbering.load(tmp_path / "later")


def tree(folder):
    return sorted(folder.rglob("*"))


@pytest.mark.parametrize("form", ["export", "state dict"])
def test_verify_keeps_only_a_copy_with_the_same_logits(form, tmp_path, monkeypatch):
    model, source = as_if_trained(tiny_model()), tmp_path / "source"
    model.save_pretrained(str(source)) if form == "export" else with_config(model, source)
    # As for a model that is newer than the table, and has its own word for groups.
    monkeypatch.setitem(sys.modules, "transformers", None)
    monkeypatch.delitem(LAYOUTS, "deepseek_v3")
    monkeypatch.setattr(model_config, "_GROUPS", ())
    before = tree(tmp_path)
    with pytest.raises(ValueError, match=r"layout is not known.*--verify"):
        renumber(source, tmp_path / "placed", placement_for("deepseek"))
    with pytest.raises(ValueError, match="the copy is another model"):
        renumber(source, tmp_path / "placed", placement_for("deepseek", num_groups=1), verify=True)
    assert tree(tmp_path) == before
    result = renumber(source, tmp_path / "placed", placement_for("deepseek"), verify=True)
    assert result.notes[-1].startswith("Verified: in paddleformers, the logits of 64 tokens")
    renumber(tmp_path / "placed", tmp_path / "back", Numbering())
    assert restored(tmp_path / "back") == restored(source)


def test_verify_says_why_it_cannot_run_a_model(tmp_path):
    source = with_config(tiny_model(), tmp_path / "source")
    state = paddle.load(str(source / "model_state.pdparams"))
    del state["model.norm.weight"]
    paddle.save(state, str(source / "model_state.pdparams"))
    with pytest.raises(ValueError, match=r"cannot run .* lacks model\.norm\.weight"):
        renumber(source, tmp_path / "placed", placement_for("deepseek"), verify=True)


def test_a_numbering_that_cannot_be_read_stops_the_job(tmp_path):
    (tmp_path / "paddle_qb_numbering.json").write_text("{")
    with pytest.raises(ValueError, match="would lose the numbering"):
        inherited_numbering.at_start(paddle.nn.Layer(), resumed=tmp_path)
