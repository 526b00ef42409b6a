"""Whether a copy of a checkpoint gives the same logits, in the library that would load it."""

import gc
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from paddle_qb.checkpoints import folders, loading
from paddle_qb.checkpoints.blocks import Block, says_mtp
from paddle_qb.checkpoints.model_config import ModelConfig

TOKENS = 256
# A share of the logits' spread. Summing the experts in another order in float32 gives 1% of this.
TOLERANCE = 1e-3

_LAYER = re.compile(r"(?:^|\.)(?:layers|blocks)\.(\d+)\.")
_OF_A_BLOCK = re.compile(r"expert|rout|gate\.|moe")


class _Ran(NamedTuple):
    logits: np.ndarray
    unused: list[str]  # the checkpoint's tensors that the model lacks


class Verifier:
    """Runs the source model first, so that a model that cannot load fails before any copying."""

    def __init__(self, source: Path, config: ModelConfig, trust_remote_code: bool) -> None:
        if not source.is_dir() or not config.file:
            raise ValueError(
                f"--verify needs a model's folder with its config.json, and {source} is not one. "
                "For a Trainer's checkpoint, give the model's config as --config FILE"
            )
        weights = folders.weights_of(source)
        if folders.is_adapter(weights):
            raise ValueError(f"{source} is an adapter, and --verify needs a whole model")
        _require_memory(4 * sum(tensor.size for tensor in weights))
        self._config, self._trust_remote_code = config.file.absolute(), trust_remote_code
        self._library, self._source = self._first_that_loads(source)
        gc.collect()  # The copying needs no model.

    def compare(self, copy: Path, blocks: list[Block]) -> str:
        """Return a sentence for the user. Raises if the logits differ."""
        self._require_use_of(blocks)
        before, after = self._source.logits, self._run(self._library, copy).logits
        difference = float(np.abs(after - before).max() / before.std())
        how = f"differ by up to {difference:.1g} of their spread" if difference else "are identical"
        found = f"in {self._library}, the logits of {before.shape[-2]} tokens {how}"
        if not difference <= TOLERANCE:
            raise ValueError(
                f"the copy is another model, and was not kept: {found}. If its routing is limited "
                "to groups of experts, place with --num-groups N"
            )
        return f"Verified: {found}."

    def _first_that_loads(self, source: Path) -> tuple[str, _Ran]:
        causes = []
        for library in ("transformers", "paddleformers")[0 if loading.is_for_hub(source) else 1 :]:
            try:
                return library, self._run(library, source)
            except Exception as error:  # A model's own code can raise any kind of error.
                causes.append(f"With {library}: {loading.cause_of(error)}")
        raise ValueError(f"--verify cannot run {source}. {'. '.join(causes)}")

    def _run(self, library: str, folder: Path) -> _Ran:
        gc.collect()  # Only one model is in memory at a time.
        if library == "transformers":
            trust = self._trust_remote_code
            loaded = loading.in_transformers(folder, self._config, trust_code=trust, exact=True)
        else:
            loaded = loading.in_paddleformers(folder, self._config, exact=True)
        if loaded.missing:
            raise ValueError(f"the checkpoint lacks {min(loaded.missing)}")
        logits = (_logits_in_pytorch if library == "transformers" else _logits_in_paddle)(
            loaded.model
        )
        if not (np.isfinite(logits).all() and logits.std() > 0):
            raise ValueError("its logits are not finite, or are all the same")
        return _Ran(logits, loaded.unused)

    def _require_use_of(self, blocks: list[Block]) -> None:
        """Raise if the library ignored an MoE tensor, since equal logits then prove nothing.

        MTP layers are exempt, because the libraries never run them.
        """
        main = (_LAYER.search(block.prefix) for block in blocks if not block.is_mtp)
        numbers = {found[1] for found in main if found}
        for name in sorted(self._source.unused):
            layer = _LAYER.search(name)
            if layer and layer[1] in numbers and _OF_A_BLOCK.search(name) and not says_mtp(name):
                raise ValueError(f"{self._library} does not use {name}, so it cannot verify a copy")


def _require_memory(needed: int) -> None:
    installed = loading.installed_memory()
    if needed > installed:
        raise ValueError(
            f"--verify holds the model in float32, which takes at least {needed / 1e9:,.0f} GB, "
            f"and this machine has {installed / 1e9:,.0f} GB"
        )


def _token_ids(config: Any) -> np.ndarray:
    """`[1, tokens]` ids from the lower half of the vocabulary, since image ids are at its end."""
    text = getattr(config, "text_config", None) or config
    tokens = min(TOKENS, getattr(text, "max_position_embeddings", None) or TOKENS)
    return np.random.default_rng(0).integers(1, text.vocab_size // 2, (1, tokens))


def _logits_in_pytorch(model: Any) -> np.ndarray:
    import torch

    with torch.no_grad():
        return model(input_ids=torch.from_numpy(_token_ids(model.config))).logits.numpy()


def _logits_in_paddle(model: Any) -> np.ndarray:
    import paddle

    token_ids = paddle.to_tensor(_token_ids(model.config))
    with paddle.no_grad():
        return model(input_ids=token_ids, return_dict=True).logits.numpy()
