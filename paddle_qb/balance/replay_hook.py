"""Which micro-batch's routes a call of a routed layer gets, also when recompute repeats that call.

Backward may come in any order, and after the replay's block has ended. But recompute saves fleet's
random state before a layer and restores it to run the layer again, so our cues travel with that
state. They live exactly as long as the graph that may need them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

import paddle
from paddle.distributed.fleet.meta_parallel import get_rng_state_tracker

from paddle_qb.balance.backward import in_backward
from paddle_qb.balance.routed_layer import Call, RoutedLayer

Play: TypeAlias = Callable[[RoutedLayer, int, Call], paddle.Tensor]
Listener: TypeAlias = Callable[[paddle.Tensor, "paddle.Tensor | None"], None]


class Cue(NamedTuple):
    """What a routed layer's next call replays."""

    play: Play
    micro_batch: int


Cues: TypeAlias = dict[RoutedLayer, Cue]

_live: Cues = {}  # for forward passes
_restored: Cues | None = None  # while recompute runs a layer again


class Hook:
    """A routed layer's `selector`. It stays once set, since a backward may yet come."""

    def __init__(self) -> None:
        self.listeners: list[Listener] = []
        self._last_call = _LastCall()

    @classmethod
    def of(cls, balancer: RoutedLayer) -> Hook:
        if balancer.why_no_replay:
            raise ValueError(f"routes cannot be recorded or replayed: {balancer.why_no_replay}")
        if not isinstance(balancer.selector, cls):
            balancer.selector = cls()
        return balancer.selector

    def __call__(self, balancer: RoutedLayer, call: Call) -> paddle.Tensor:
        is_forward = not in_backward()
        is_counting = balancer.counter.is_counting(call.training)
        if is_forward:
            cue = _advance(_live, balancer)
            self._last_call.note(cue, is_training=is_counting)
        else:
            cue = self._last_call.take() if _restored is None else _advance(_restored, balancer)
        if cue is None:
            indices = call.choose(call.mask, is_counting)
        else:
            indices = cue.play(balancer, cue.micro_batch, call)
        for listener in self.listeners if is_forward else []:
            listener(indices, call.mask)
        return indices

    def __reduce__(self) -> tuple[type, tuple]:
        return Hook, ()  # a copy of the model is not being recorded or replayed


@contextmanager
def cued(balancers: Iterable[RoutedLayer], play: Play) -> Iterator[dict[RoutedLayer, int]]:
    """Each balancer's n-th call goes to `play` with n. Afterwards the dict holds their calls."""
    calls = dict.fromkeys(balancers, 0)
    if calls.keys() & _live.keys():
        raise ValueError("these routers are already replaying: pass all micro-batches as one list")
    _carry_cues_with_random_state()
    for balancer in calls:
        Hook.of(balancer)
        _live[balancer] = Cue(play, 0)
    try:
        yield calls
    finally:
        calls.update({balancer: _live.pop(balancer).micro_batch for balancer in calls})


def _advance(cues: Cues, balancer: RoutedLayer) -> Cue | None:
    if cue := cues.get(balancer):
        cues[balancer] = Cue(cue.play, cue.micro_batch + 1)
    return cue


class _LastCall:
    """For recompute with `preserve_rng_state=False`, where only one call may be in flight."""

    def __init__(self) -> None:
        self._in_flight = 0
        self._cue: Cue | None = None

    def note(self, cue: Cue | None, *, is_training: bool) -> None:
        if not self._in_flight:
            self._cue = cue
        elif is_training:
            self._cue = cue or self._cue
        self._in_flight += is_training

    def take(self) -> Cue | None:
        if self._cue and self._in_flight > 1:
            raise ValueError(
                "a replayed router is being recomputed with preserve_rng_state=False, so nothing "
                f"tells which of its {self._in_flight} calls this is: set preserve_rng_state=True"
            )
        self._in_flight = max(0, self._in_flight - 1)
        return self._cue


class _StatesWithCues(dict):
    cues: Cues | None = None

    def __reduce__(self) -> tuple[type, tuple]:
        return dict, (dict(self),)  # a checkpoint gets the random state alone


@functools.cache
def _carry_cues_with_random_state() -> None:
    tracker = get_rng_state_tracker()
    get_states, set_states = tracker.get_states_tracker, tracker.set_states_tracker

    def save() -> _StatesWithCues:
        states = _StatesWithCues(get_states())
        states.cues = _copy(_restored if in_backward() else _live)
        return states

    def restore(states: dict[str, Any]) -> None:
        global _restored
        set_states(states)
        if in_backward():
            _restored = _copy(getattr(states, "cues", {}))

    tracker.get_states_tracker, tracker.set_states_tracker = save, restore


def _copy(cues: Cues | None) -> Cues | None:
    return None if cues is None else dict(cues)
