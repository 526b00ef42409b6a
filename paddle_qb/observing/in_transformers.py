"""A model in PyTorch's `transformers`. We count its own choices, and never recompute them."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from paddle_qb.checkpoints import loading
from paddle_qb.checkpoints.model_config import ModelConfig
from paddle_qb.checkpoints.numbering import CONFIG_NAME
from paddle_qb.observing.observed import Counted, CountedStats
from paddle_qb.telemetry.model_record import RouterRecord

_ROUTERS = ("router", "gate")
_EXPERTS = ("experts", "input_linear")  # The second is Granite's in older releases.
_BIASES = ("e_score_correction_bias", "expert_bias")


class InTransformers:
    def __init__(self, folder: Path, config: ModelConfig, ranks: int, trust_code: bool) -> None:
        self.tokenizer = loading.tokenizer_in_transformers(folder, trust_code=trust_code)
        self._model = loading.in_transformers(
            folder, folder / CONFIG_NAME, trust_code=trust_code, exact=False
        ).for_routing()
        self._ranks, self._groups = ranks, config.num_groups
        self._top_groups = (config.top_groups or 1) if self._groups > 1 else 1
        self._blocks = {
            f"{path}.{name}": _Block(block, router, experts)
            for path, block in self._model.named_modules()
            for name, router in _first_child(block, _ROUTERS)
            for _, experts in _first_child(block, _EXPERTS)
        }
        if not self._blocks:
            raise ValueError("it has no layer with a router beside its experts")
        self.routers = {name: RouterRecord(name, self._groups) for name in self._blocks}
        self.hash_layers: list[str] = []  # They are counted like any other.

    def step(self, token_ids: np.ndarray) -> CountedStats:
        ids = torch.from_numpy(token_ids).to(self._model.device)
        with torch.inference_mode():
            self._model.base_model(input_ids=ids, use_cache=False)
        # A block that no text passes through, such as one for images, is left out.
        counted = {name: each.take() for name, each in self._blocks.items() if each.has_run}
        if not counted:
            raise ValueError("no MoE layer was given a token")
        return CountedStats(counted, self._ranks, self._groups, self._top_groups)


class _Block:
    """Counts one block. Most routers return their choices; else we read the experts' input."""

    def __init__(self, block: torch.nn.Module, router: torch.nn.Module, experts: Any) -> None:
        self.has_run = False
        self._name, self._experts = type(block).__name__, _number_of(experts)
        tensors = [*block.named_parameters(), *block.named_buffers()]
        biases = (each for name, each in tensors if name.endswith(_BIASES))
        bias = next((each for each in biases if each.numel() == self._experts), None)
        self._bias = None if bias is None else bias.detach().float().flatten().cpu().numpy()
        self._chosen: dict[str, list[torch.Tensor]] = {"experts": [], "router": []}
        experts.register_forward_pre_hook(partial(self._see, "experts"), with_kwargs=True)
        router.register_forward_hook(self._see_router)

    def take(self) -> Counted:
        """The loads since the last call."""
        chosen = self._chosen["router"] or self._chosen["experts"]
        if not chosen:
            raise ValueError(f"its {self._name} does not show which experts it chooses")
        ids = torch.cat([each.flatten() for each in chosen])
        self._chosen = {"experts": [], "router": []}
        # Numbers beyond the last are those of LongCat's experts that compute nothing.
        load = torch.bincount(ids, minlength=self._experts)[: self._experts]
        return Counted(load.cpu().numpy(), chosen[0].shape[-1], self._bias)

    def _see_router(self, router: torch.nn.Module, _: Any, output: Any) -> None:
        if type(router).__name__ == "Llama4Router":  # It gives unchosen experts a weight of zero.
            output = output[0].topk(router.top_k).indices
        elif type(router).__name__.endswith("TopKGating"):  # It gives a count for each expert.
            output = torch.arange(self._experts).repeat_interleave(torch.tensor(output[3]))
            output = output.reshape(-1, router.top_k)
        self._see("router", router, output)

    def _see(self, where: str, _: torch.nn.Module, values: Any, named: Any = None) -> None:
        self.has_run = True
        values = [*(values if isinstance(values, tuple) else [values]), *(named or {}).values()]
        found = [each for each in values if _are_choices(each)]
        if len(found) == 1:
            self._chosen[where] += found


def _are_choices(value: Any) -> bool:
    """Integers `[..., tokens, k]`."""
    is_tensor = isinstance(value, torch.Tensor)
    return is_tensor and value.dtype in (torch.int32, torch.int64) and value.ndim > 1


def _first_child(block: torch.nn.Module, names: tuple[str, ...]) -> list[tuple[str, Any]]:
    """Empty if it has none of them."""
    children = dict(block.named_children())
    return [(name, children[name]) for name in names if name in children][:1]


def _number_of(experts: torch.nn.Module) -> int:
    if isinstance(experts, torch.nn.ModuleList):
        return len(experts)
    stacked = [len(each) for each in experts.parameters() if each.ndim == 3]
    return min(stacked) if stacked else int(experts.num_experts)
