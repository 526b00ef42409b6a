"""This pipeline stage's experts. Whatever reads them must see the correct model.

An expert's home is its original slot. The weights and the optimizer's state go home separately, and
only for a reader that cannot find them by name. They move back automatically: the weights before
the next training pass, and the state before the next update.
"""

from __future__ import annotations

import functools
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import paddle

from paddle_qb._compat import checkpoint_names_of, forget_checkpoint_names, job_store
from paddle_qb.balance.discovery import Model, named_layers, roots_of
from paddle_qb.moving.experts import Experts
from paddle_qb.moving.gradients import GradientReturn
from paddle_qb.moving.hooks import Hooks
from paddle_qb.moving.optimizers import Optimizer

# A move needs two buffers, each of this share of the experts' weights and state.
_PIECE_SHARE = 0.02
_PIECE_BYTES = (256 << 10, 256 << 20)
_STATE_BYTES_A_WEIGHT = 8  # at least: AdamW's two moments
_WAIT_FOR_PEERS_S = 600
_LISTED_EXPERT = re.compile(r"(.*\bexperts)\.(\d+)\.")


class Stage:
    """Moves one pipeline stage's experts between their homes and their placed slots.

    Args:
        ranks: this stage's ranks, which all hold the same tables.
    """

    def __init__(
        self, model: Model, experts: Sequence[Experts], optimizer: Optimizer, ranks: Sequence[int]
    ) -> None:
        self.experts, self.hooks = experts, Hooks()
        self.optimizer, self._ranks = optimizer, tuple(ranks)
        self._roots = roots_of(model)
        self._pipelines = [x for _, x in named_layers(model) if checkpoint_names_of(x)]
        self._weights_are_settled = True
        self._is_moving = False
        self.piece_bytes = _piece_bytes(experts, ranks)
        self._copies = [each.copies for each in experts if each.copies]
        self.gradients = GradientReturn(self._copies, optimizer, self.piece_bytes)

    def guard_reads(self, trainer: Any | None) -> None:
        """Sends experts home before a Trainer saves. Other loops may save each `state_dict`."""
        unnamed = [each for each in self.experts if each.is_stacked or trainer is None]
        for each in self.experts:
            to_send_home = unnamed if each in unnamed else []
            for holder in each.holders:
                self.hooks.before(holder, "_state_dict_impl", self._reading_weights(to_send_home))
        outermost, hooks = self.optimizer.outermost, self.hooks
        for name in ("state_dict", "set_state_dict"):
            hooks.before(outermost, name, lambda: self._bring(state=lambda each: each.home))
        if hasattr(outermost, "sharded_state_dict"):  # It takes its names from the model's.
            to_weights = lambda: self._bring(state=lambda each: each.weights_at)  # noqa: E731
            hooks.before(outermost, "sharded_state_dict", to_weights)
        hooks.before(self.optimizer.innermost, "_apply_optimize", self.settle)
        hooks.before(self.optimizer.innermost, "_apply_optimize", self.note_new_weights)
        for root in self._roots:
            hooks.around(root, "set_state_dict", functools.partial(self._load, root))
        for name in ("_save_checkpoint", "save_model", "train") if trainer else ():
            hooks.before(trainer, name, self.go_home)

    def settle(self) -> None:
        """Put weights and state where the tables say. Every rank of the stage must call this."""
        self._move(self.experts, lambda each: each.table, lambda each: each.table)

    def note_new_weights(self) -> None:
        for each in self._copies:
            each.are_stale = True

    def before_pass(self, block: paddle.nn.Layer, experts: Experts) -> None:
        """Gradients must be computed where the optimizer's state will be. Evaluation has none."""
        self._require_whole()
        if block.training or paddle.is_grad_enabled():
            self._return_weights()
        if block.training and experts.copies and experts.copies.are_stale:
            experts.copies.send_weights(self.piece_bytes)

    def guard_backward(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A loop may save between its forward and its backward pass, which reads the weights."""
        result = forward(*args, **kwargs)
        output = result[0] if isinstance(result, tuple) else result
        if not output.stop_gradient:
            output.register_hook(lambda _: self._return_weights())
        return result

    def go_home(self) -> None:
        self._bring(weights=lambda each: each.home, state=lambda each: each.home)

    def _return_weights(self) -> None:
        if not self._weights_are_settled:
            self._move(self.experts, weights=lambda each: each.table)

    def _reading_weights(self, experts: list[Experts]) -> Callable[[], None]:
        def before_reading() -> None:
            self._require_whole()
            if away := [each for each in experts if _differ(each.weights_at, each.home)]:
                _meet(away[0].group.ranks, "the model's state_dict")
                self._move(away, weights=lambda each: each.home)

        return before_reading

    def _bring(self, weights: _Where | None = None, state: _Where | None = None) -> None:
        """Moves experts for an outside call, which some ranks of the stage might fail to make."""
        self._require_whole()
        if any(
            (weights and _differ(each.weights_at, weights(each)))
            or (state and _differ(each.state_at, state(each)))
            for each in self.experts
        ):
            _meet(self._ranks, "a save, or the optimizer's state_dict")
        self._move(self.experts, weights, state)

    @paddle.no_grad()
    def _move(
        self, experts: Iterable[Experts], weights: _Where | None = None, state: _Where | None = None
    ) -> None:
        self._require_whole()
        self._is_moving = True
        for each in experts:
            if weights and _differ(each.weights_at, weights(each)):
                each.move_weights(weights(each), self.piece_bytes)
                for pipeline in () if each.is_stacked else self._pipelines:
                    forget_checkpoint_names(pipeline)
            if state and _differ(each.state_at, state(each)):
                each.move_state(state(each), self.piece_bytes)
        self._is_moving = False
        self._weights_are_settled = not any(_differ(x.weights_at, x.table) for x in self.experts)

    def _require_whole(self) -> None:
        if self._is_moving:
            raise ValueError(
                "a move of experts was cut short, so some are in pieces, and this model must not "
                "be saved or trained: resume from the last checkpoint in a new process"
            )

    def _load(
        self, model: Any, load: Callable[..., Any], state_dict: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Paddle only warns about names that it cannot match, and a pipeline does not even warn."""
        given = _experts_in(state_dict)
        for layer, held in _experts_in(model.state_dict()).items():
            if len(given.get(layer, ())) == len(held) and given[layer] != held:
                raise ValueError(
                    "this state dict holds other experts than this rank does now, as they have "
                    "moved. Load one that has all experts, or one from after the last move"
                )
        self.note_new_weights()
        return load(state_dict, *args, **kwargs)


_Where = Callable[[Experts], np.ndarray]


def _differ(one: np.ndarray, other: np.ndarray) -> bool:
    """Tables are never changed in place, so most calls end at the first test."""
    return one is not other and not np.array_equal(one, other)


def _experts_in(state_dict: Iterable[str]) -> dict[str, set[str]]:
    """The numbers of each layer's listed experts."""
    found = defaultdict(set)
    for match in filter(None, map(_LISTED_EXPERT.match, state_dict)):
        found[match[1]].add(match[2])
    return found


def _piece_bytes(experts: Sequence[Experts], ranks: Sequence[int]) -> int:
    """Uses only shapes, since every rank of the stage must cut the same pieces."""
    held = 0.0
    for each in experts:
        replicas, here = len(ranks) / each.group.nranks, len(each.home) // each.group.nranks
        held += here * sum(array.bytes_of_an_expert for array in each.weights())
        held += here * each.trained_weights_of_an_expert * _STATE_BYTES_A_WEIGHT / replicas
    return int(np.clip(held * _PIECE_SHARE, *_PIECE_BYTES))


def _meet(ranks: Sequence[int], what: str) -> None:
    """Waits for all `ranks`. A lone rank would send weights to peers that expect tokens."""
    store, key = job_store(), f"paddle_qb/moving/{ranks[0]}/{ranks[-1]}/{len(ranks)}"
    arrived = store.add(key, 1)
    everyone = -(-arrived // len(ranks)) * len(ranks)
    deadline = time.monotonic() + _WAIT_FOR_PEERS_S
    while store.add(key, 0) < everyone:
        if time.monotonic() > deadline:
            store.add(key, -1)
            raise ValueError(
                f"{what} must bring moved experts back to their own ranks, so ranks {ranks[0]} to "
                f"{ranks[-1]} must all ask for it, but some have not in {_WAIT_FOR_PEERS_S} s"
            )
        time.sleep(0.002)
