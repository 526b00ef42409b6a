"""Whether a copy of a checkpoint gives the same logits, in the library that would load it."""

import gc
import os
import re
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from paddle_qb.checkpoints import folders
from paddle_qb.checkpoints.blocks import Block, says_mtp
from paddle_qb.checkpoints.model_config import ModelConfig

TOKENS = 256
# Of the logits' spread. Summing experts in another order in float32 gives a hundredth of this.
TOLERANCE = 1e-3

_LAYER = re.compile(r"(?:^|\.)(?:layers|blocks)\.(\d+)\.")
_DEGREES = (
    *("tensor_model_parallel_size", "pipeline_model_parallel_size"),
    *("expert_model_parallel_size", "context_parallel_size"),
)
_OF_A_BLOCK = re.compile(r"expert|rout|gate\.|moe")


class _Loaded(NamedTuple):
    logits: np.ndarray
    missing: list[str]  # the model's tensors that the checkpoint lacks
    unused: list[str]  # the checkpoint's tensors that the model lacks


class Verifier:
    """Runs the source at once, so that a model that cannot be loaded fails before the copying."""

    def __init__(self, source: Path, config: ModelConfig, trust_remote_code: bool) -> None:
        if not source.is_dir() or not config.file:
            raise ValueError(
                f"--verify needs a model's folder with its config.json, and {source} is not one. "
                "For a Trainer's checkpoint, give the model's as --config FILE"
            )
        weights = folders.weights_of(source)
        if folders.is_adapter(weights):
            raise ValueError(f"{source} is an adapter, and --verify needs a whole model")
        _require_memory(4 * sum(tensor.size for tensor in weights))
        self._config, self._trust_remote_code = config.file.absolute(), trust_remote_code
        self._is_for_hub = not any(each.has_hub_layout is False for each in weights)
        self._library, self._source = self._first_that_loads(source)

    def compare(self, copy: Path, blocks: list[Block]) -> str:
        """A sentence for the user. It raises unless the logits are the same."""
        self._require_use_of(blocks)
        before, after = self._source.logits, self._load(self._library, copy).logits
        difference = float(np.abs(after - before).max() / before.std())
        how = f"differ by up to {difference:.1g} of their spread" if difference else "are identical"
        found = f"in {self._library}, the logits of {before.shape[-2]} tokens {how}"
        if not difference <= TOLERANCE:
            raise ValueError(
                f"the copy is another model, and was not kept: {found}. If its routing is limited "
                "to groups of experts, place with --num-groups N"
            )
        return f"Verified: {found}."

    def _first_that_loads(self, source: Path) -> tuple[str, _Loaded]:
        causes = []
        for library in ("transformers", "paddleformers")[0 if self._is_for_hub else 1 :]:
            try:
                return library, self._load(library, source)
            except Exception as error:  # A model's own code fails in any way at all.
                cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
                causes.append(f"With {library}: {cause:.300}")
        raise ValueError(f"--verify cannot run {source}. {'. '.join(causes)}")

    def _load(self, library: str, folder: Path) -> _Loaded:
        if library == "transformers":
            loaded = _in_transformers(folder, self._config, self._trust_remote_code)
        else:
            loaded = _in_paddleformers(folder, self._config, self._is_for_hub)
        gc.collect()  # Only one model is in memory at a time.
        if loaded.missing:
            raise ValueError(f"the checkpoint lacks {min(loaded.missing)}")
        if not (np.isfinite(loaded.logits).all() and loaded.logits.std() > 0):
            raise ValueError("its logits are not finite, or are all the same")
        return loaded

    def _require_use_of(self, blocks: list[Block]) -> None:
        """Equal logits say nothing of tensors that the library left out. It runs no MTP layer."""
        main = (_LAYER.search(block.prefix) for block in blocks if not block.is_mtp)
        numbers = {found[1] for found in main if found}
        for name in sorted(self._source.unused):
            layer = _LAYER.search(name)
            if layer and layer[1] in numbers and _OF_A_BLOCK.search(name) and not says_mtp(name):
                raise ValueError(f"{self._library} does not use {name}, so it cannot verify a copy")


def _require_memory(needed: int) -> None:
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > installed:
        raise ValueError(
            f"--verify holds the model in float32, which takes at least {needed / 1e9:,.0f} GB, "
            f"and this machine has {installed / 1e9:,.0f} GB"
        )


def _token_ids(config: Any) -> np.ndarray:
    """`[1, tokens]` from the lower half of the vocabulary, as images' ids are at its end."""
    text = getattr(config, "text_config", None) or config
    tokens = min(TOKENS, getattr(text, "max_position_embeddings", None) or TOKENS)
    return np.random.default_rng(0).integers(1, text.vocab_size // 2, (1, tokens))


def _in_transformers(folder: Path, config_file: Path, trust_remote_code: bool) -> _Loaded:
    import torch
    import transformers

    trust = {"trust_remote_code": trust_remote_code}
    config = transformers.AutoConfig.from_pretrained(config_file, **trust)
    is_multimodal = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    auto = "AutoModelForImageTextToText" if is_multimodal else "AutoModelForCausalLM"
    model, report = getattr(transformers, auto).from_pretrained(
        folder, config=config, dtype=torch.float32, output_loading_info=True, **trust
    )
    with torch.no_grad():
        logits = model.eval()(input_ids=torch.from_numpy(_token_ids(config))).logits
    return _Loaded(logits.numpy(), list(report["missing_keys"]), list(report["unexpected_keys"]))


def _in_paddleformers(folder: Path, config_file: Path, is_for_hub: bool) -> _Loaded:
    import paddle
    from paddleformers import transformers

    config = transformers.AutoConfig.from_pretrained(str(config_file))
    config.update(dict.fromkeys(_DEGREES, 1) | {"sequence_parallel": False, "dtype": "float32"})
    name = type(config).__name__.removesuffix("Config") + "ForCausalLM"
    name = next(iter(config.architectures or ()), name).removesuffix("Deprecated")
    # A family's older class runs without PaddleFleet and without a launch.
    classes = (getattr(transformers, each, None) for each in (f"{name}Deprecated", name))
    if (build := next(filter(None, classes), None)) is None:
        raise ValueError(f"it has no class {name}")
    missing, unused = [], []
    if is_for_hub:
        with tempfile.TemporaryDirectory() as links:  # It writes into the folder that it loads.
            for file in [*folder.glob("*.safetensors"), *folder.glob("*.json")]:
                Path(links, file.name).symlink_to(file.absolute())
            model = build.from_pretrained(links, config=config, dtype="float32")
    else:
        model = build(config)
        wanted, stored = model.state_dict(), {x.name: x for x in folders.weights_of(folder)}
        missing, unused = [*wanted.keys() - stored], [*stored.keys() - wanted]
        for name in wanted.keys() & stored:
            values = stored[name].read().astype(wanted[name].numpy().dtype)
            wanted[name].set_value(values.reshape(wanted[name].shape))
    model.eval()
    with paddle.no_grad():
        logits = model(input_ids=paddle.to_tensor(_token_ids(config)), return_dict=True).logits
    return _Loaded(logits.numpy(), missing, unused)
