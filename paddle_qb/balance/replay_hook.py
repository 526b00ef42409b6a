"""Finds the micro-batch whose routes a router call gets, also when recompute repeats the call.

Backward may come in any order, and after the replay's block has ended. But recompute saves fleet's
random state before a layer and restores it to run the layer again, so the cursors are saved with
that state. Fleet's tracker is patched for that during the block, and until the graphs that were
recomputed from it are freed.

If no random state is saved, the cursors are kept on the context that the two passes share, which
belongs to Paddle's `recompute` or to a PyLayer. A recompute with neither is refused.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

import paddle
from paddle.distributed.fleet.meta_parallel import get_rng_state_tracker

from paddle_qb.balance.backward import in_backward, recompute_contexts, running_segments
from paddle_qb.balance.routed_layer import Call, RoutedLayer

ReplayFn: TypeAlias = Callable[[RoutedLayer, int, Call], paddle.Tensor]
Listener: TypeAlias = Callable[[paddle.Tensor, Call], None]


class ReplayCursor(NamedTuple):
    """What a routed layer's next call replays."""

    replay: ReplayFn
    call: int  # its number, from the start of the replay


Cursors: TypeAlias = dict[RoutedLayer, ReplayCursor]


class ReplayHook:
    """A routed layer's `selector`. It is never removed, since a backward pass may still come."""

    def __init__(self) -> None:
        self.listeners: list[Listener] = []
        self._replays: weakref.WeakSet[ReplayFn] = weakref.WeakSet()  # whose graphs may be alive
        self._replayed_outside_segments = False

    @classmethod
    def of(cls, layer: RoutedLayer) -> ReplayHook:
        if not isinstance(layer.selector, cls):
            layer.selector = cls()
        return layer.selector

    def is_recording(self) -> bool:
        return bool(self.listeners) and not in_backward()

    def is_replaying(self, layer: RoutedLayer) -> bool:
        return self._cursor(layer, not in_backward(), advance=False) is not None

    def __call__(self, layer: RoutedLayer, call: Call) -> paddle.Tensor:
        is_forward = not in_backward()
        cursor = self._cursor(layer, is_forward, advance=True)
        if cursor is None:
            indices = call.choose(call.mask, layer.counter.is_counting(call.training))
        else:
            indices = cursor.replay(layer, cursor.call, call)
        for listener in self.listeners if is_forward else []:
            listener(indices, call)
        return indices

    def __reduce__(self) -> tuple[type, tuple]:
        return ReplayHook, ()  # a copy of the model is not being recorded or replayed

    def _cursor(self, layer: RoutedLayer, is_forward: bool, advance: bool) -> ReplayCursor | None:
        patch = _TrackerPatch.current()
        if is_forward:
            cursor = _take(patch.live, layer, advance) if patch else None
        else:
            cursor = self._cursor_of_first_pass(layer, patch, advance)
        # Segments may be nested, so one can be in its first pass during backward too.
        contexts = recompute_contexts(second_pass=False)
        notes = [_notes_on(each).setdefault(layer, _Calls()) for each in contexts]
        if cursor and advance:
            self._replays.add(cursor.replay)
            for each in notes:
                each.cursors.append(cursor)
            if is_forward and not contexts and paddle.is_grad_enabled():
                self._replayed_outside_segments = True
        return cursor

    def _cursor_of_first_pass(
        self, layer: RoutedLayer, patch: _TrackerPatch | None, advance: bool
    ) -> ReplayCursor | None:
        if patch and patch.restored is not None:
            self._replayed_outside_segments = False  # This model's recompute saves the state.
            return _take(patch.restored, layer, advance)
        for segment in running_segments(second_pass=True)[:1]:
            if calls := _notes_on(segment.context).get(layer):
                return calls.repeat(advance)
            if segment.is_paddles:  # Its first pass is older than this hook.
                return None
        if self._replays or self._replayed_outside_segments:
            raise ValueError(
                "a router that has replayed routes is being recomputed, but nothing shows which "
                "forward pass this repeats. Use Paddle's recompute, or save and restore the state "
                "of fleet's RNG tracker as it does"
            )
        return None


@contextmanager
def replaying(layers: Collection[RoutedLayer], replay: ReplayFn) -> Iterator[None]:
    """In this block, each layer's n-th call goes to `replay`, with n as an argument."""
    for layer in layers:
        ReplayHook.of(layer)
    # A new object, which only this block and its cursors refer to.
    replay = functools.partial(replay)
    live = _TrackerPatch.for_lifetime_of(replay).live
    if live.keys() & layers:
        raise ValueError("these routers are already replaying: pass all micro-batches as one list")
    live.update(dict.fromkeys(layers, ReplayCursor(replay, 0)))
    try:
        yield
    finally:
        for layer in layers:
            del live[layer]


def _take(cursors: Cursors, layer: RoutedLayer, advance: bool) -> ReplayCursor | None:
    if (cursor := cursors.get(layer)) and advance:
        cursors[layer] = ReplayCursor(cursor.replay, cursor.call + 1)
    return cursor


class _Calls:
    """The replayed calls of one layer in the first pass of a segment."""

    def __init__(self) -> None:
        self.cursors: list[ReplayCursor] = []
        self._repeated = 0

    def repeat(self, advance: bool) -> ReplayCursor | None:
        """Returns the next cursor. With `retain_graph`, the segment may run many times."""
        if not self.cursors:
            return None
        cursor = self.cursors[self._repeated % len(self.cursors)]
        self._repeated += advance
        return cursor


def _notes_on(context: object) -> dict[RoutedLayer, _Calls]:
    return vars(context).setdefault("paddle_qb_calls", {})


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
