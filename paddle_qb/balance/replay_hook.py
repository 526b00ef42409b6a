"""Which micro-batch's routes a call of a routed layer gets, also when recompute repeats that call.

Backward may come in any order, and after the replay's block has ended. But recompute saves fleet's
random state before a layer and restores it to run the layer again, so the cursors are saved with
that state. Fleet's tracker is patched for that during the block, and until the graphs that were
recomputed from it are freed.

With `preserve_rng_state=False` no state is saved. Paddle's own `recompute` then finds the cursor on
its context, and any other recompute gets that of the last call.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

import paddle
from paddle.distributed.fleet.meta_parallel import get_rng_state_tracker

from paddle_qb.balance.backward import in_backward, may_be_recomputed, recompute_contexts
from paddle_qb.balance.routed_layer import Call, RoutedLayer

ReplayFn: TypeAlias = Callable[[RoutedLayer, int, Call], paddle.Tensor]
Listener: TypeAlias = Callable[[paddle.Tensor, "paddle.Tensor | None"], None]


class ReplayCursor(NamedTuple):
    """What a routed layer's next call replays."""

    replay: ReplayFn
    micro_batch: int


Cursors: TypeAlias = dict[RoutedLayer, ReplayCursor]


class ReplayHook:
    """A routed layer's `selector`. It stays once set, since a backward may yet come."""

    def __init__(self) -> None:
        self.listeners: list[Listener] = []
        self.has_replayed = False
        self._last_call = _LastCall()

    @classmethod
    def of(cls, layer: RoutedLayer) -> ReplayHook:
        if layer.why_no_replay:
            raise ValueError(f"routes cannot be recorded or replayed: {layer.why_no_replay}")
        if not isinstance(layer.selector, cls):
            layer.selector = cls()
        return layer.selector

    def __call__(self, layer: RoutedLayer, call: Call) -> paddle.Tensor:
        is_forward, patch = not in_backward(), _TrackerPatch.current()
        is_counting = layer.counter.is_counting(call.training)
        if is_forward:
            cursor = _advance(patch.live, layer) if patch else None
            if may_be_recomputed():
                self._last_call.note(cursor, is_training=is_counting)
        else:
            cursor = self._cursor_of_first_pass(layer, patch)
        for context in recompute_contexts(second_pass=False):  # in backward too, if they are nested
            _cursors_on(context, layer).append(cursor)
        if cursor is None:
            indices = call.choose(call.mask, is_counting)
        else:
            indices, self.has_replayed = cursor.replay(layer, cursor.micro_batch, call), True
        for listener in self.listeners if is_forward else []:
            listener(indices, call.mask)
        return indices

    def __reduce__(self) -> tuple[type, tuple]:
        return ReplayHook, ()  # a copy of the model is not being recorded or replayed

    def _cursor_of_first_pass(
        self, layer: RoutedLayer, patch: _TrackerPatch | None
    ) -> ReplayCursor | None:
        if patch and patch.restored is not None:
            cursor = _advance(patch.restored, layer)
        elif contexts := recompute_contexts(second_pass=True):
            cursors = _cursors_on(contexts[0], layer)  # none if that pass is older than this hook
            if any(cursors) and len(cursors) > 1:
                raise _ambiguous_call(len(cursors))
            cursor = cursors[0] if cursors else None
        else:
            return self._last_call.take()
        self._last_call.release(cursor)
        return cursor


@contextmanager
def replaying(layers: Iterable[RoutedLayer], replay: ReplayFn) -> Iterator[dict[RoutedLayer, int]]:
    """Each layer's n-th call goes to `replay` with n. Afterwards the dict holds their calls."""
    calls = dict.fromkeys(layers, 0)
    for layer in calls:
        ReplayHook.of(layer)
    # A new object, which only this block and its cursors refer to.
    replay = functools.partial(replay)
    live = _TrackerPatch.for_lifetime_of(replay).live
    if calls.keys() & live.keys():
        raise ValueError("these routers are already replaying: pass all micro-batches as one list")
    live.update(dict.fromkeys(calls, ReplayCursor(replay, 0)))
    try:
        yield calls
    finally:
        calls.update({layer: live.pop(layer).micro_batch for layer in calls})


def _advance(cursors: Cursors, layer: RoutedLayer) -> ReplayCursor | None:
    if cursor := cursors.get(layer):
        cursors[layer] = ReplayCursor(cursor.replay, cursor.micro_batch + 1)
    return cursor


def _cursors_on(context: object, layer: RoutedLayer) -> list[ReplayCursor | None]:
    """One for each call of `layer` in the first pass of that recompute."""
    return vars(context).setdefault("paddle_qb_cursors", {}).setdefault(layer, [])


def _ambiguous_call(calls: int) -> ValueError:
    return ValueError(
        "a replayed router is being recomputed with preserve_rng_state=False, so nothing tells "
        f"which of its {calls} calls this is: set preserve_rng_state=True"
    )


class _LastCall:
    """For a recompute that is not Paddle's and saves no random state: one call may be in flight."""

    def __init__(self) -> None:
        self._in_flight = 0
        self._calls = 0  # since none was in flight: those that are left could be any of them
        self._cursor: ReplayCursor | None = None

    def note(self, cursor: ReplayCursor | None, *, is_training: bool) -> None:
        if not self._in_flight:
            self._cursor, self._calls = cursor, 0
        elif is_training:
            self._cursor = cursor or self._cursor
        self._in_flight += is_training
        self._calls += is_training

    def take(self) -> ReplayCursor | None:
        if self._cursor and self._calls > 1:
            raise _ambiguous_call(self._calls)
        self._in_flight = max(0, self._in_flight - 1)
        return self._cursor

    def release(self, cursor: ReplayCursor | None) -> None:
        """For a call that found its `cursor` elsewhere."""
        self._in_flight = max(0, self._in_flight - 1)
        if cursor and not self._in_flight:  # a call without one may be older than the hook
            self._cursor = None


class _StatesWithCursors(dict):
    cursors: Cursors | None = None

    def __reduce__(self) -> tuple[type, tuple]:
        return dict, (dict(self),)  # a checkpoint gets the random state alone


class _TrackerPatch:
    """Makes fleet's RNG tracker save and restore the cursors too. There is at most one."""

    _ATTRIBUTE = "paddle_qb_replay"

    def __init__(self) -> None:
        self.live: Cursors = {}  # for forward passes
        self.restored: Cursors | None = None  # while recompute runs a layer again
        self._users = 0
        self._tracker = get_rng_state_tracker()
        self._get_states = self._tracker.get_states_tracker
        self._set_states = self._tracker.set_states_tracker
        self._ours = {
            "get_states_tracker": self._save,
            "set_states_tracker": self._restore,
            self._ATTRIBUTE: self,
        }
        attributes = vars(self._tracker)
        self._replaced = {name: attributes[name] for name in self._ours if name in attributes}
        attributes.update(self._ours)

    @classmethod
    def current(cls) -> _TrackerPatch | None:
        return getattr(get_rng_state_tracker(), cls._ATTRIBUTE, None)

    @classmethod
    def for_lifetime_of(cls, user: object) -> _TrackerPatch:
        patch = cls.current() or cls()
        patch._users += 1
        weakref.finalize(user, patch._release)
        return patch

    def _release(self) -> None:
        self._users -= 1
        attributes = vars(self._tracker)
        # If another library has wrapped our methods since, they must go on working inside its own.
        if self._users or any(attributes.get(name) is not our for name, our in self._ours.items()):
            return
        for name in self._ours:
            del attributes[name]
        attributes.update(self._replaced)

    def _save(self) -> _StatesWithCursors:
        states = _StatesWithCursors(self._get_states())
        states.cursors = _copy(self.restored if in_backward() else self.live)
        return states

    def _restore(self, states: dict[str, Any]) -> None:
        self._set_states(states)
        if in_backward():
            self.restored = _copy(getattr(states, "cursors", {}))


def _copy(cursors: Cursors | None) -> Cursors | None:
    return None if cursors is None else dict(cursors)
