"""Records which experts each token chose, to replay them later."""

from __future__ import annotations

import traceback
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial

import paddle

from paddle_qb.balance.discovery import Model
from paddle_qb.balance.replay_hook import ReplayHook
from paddle_qb.balance.replay_routes import NO_ROUTE, routers_of, smallest_dtype
from paddle_qb.balance.routed_layer import Call, RoutedLayer
from paddle_qb.balance.token_layout import TokenLayout

# PaddleFormers' decoding loops that move their hypotheses between the rows of the batch.
_BEAM_SEARCHES = ("beam_search", "group_beam_search")


@contextmanager
def record_routes(model: Model) -> Iterator[Recording]:
    """Record each router's choices. Routing and counting go on as usual."""
    routers = routers_of(model, to_replay=False)
    recording = Recording(routers)
    with ExitStack() as stack:
        for name, layer in routers.items():
            listeners = ReplayHook.of(layer).listeners
            listener = partial(recording._add, name, layer)
            listeners.append(listener)
            stack.callback(listeners.remove, listener)
        yield recording


class Recording:
    """Routes are uint8 up to 256 experts, else int16. Masked rows hold -1, in uint8 as 255."""

    def __init__(self, routers: Mapping[str, RoutedLayer]) -> None:
        self.names = list(routers)
        self._dtype = smallest_dtype([each.routing for each in routers.values()])
        self._passes: dict[str, list[_Pass]] = {name: [] for name in routers}
        self._is_of_beam_search = False

    @property
    def routes(self) -> paddle.Tensor:
        """`[tokens, layers, k]` of one pass, or of a prefill and the steps that decode after it.

        Decoding a batch gives `[sequences, tokens, layers, k]`. Where it is not clear which
        sequence a token belongs to, this raises a ValueError.
        """
        if self._is_of_beam_search:
            raise ValueError(
                "beam search moves its hypotheses between the rows of the batch, so a row's routes "
                "are not one sequence's. Record one forward pass over its results instead"
            )
        by_router = {name: _by_sequence(name, each) for name, each in self._all_passes().items()}
        batches = {name: sequences for name, (sequences, _) in by_router.items()}
        _require_equal(batches, "sequences")
        routes = _side_by_side({name: rows for name, (_, rows) in by_router.items()})
        sequences = batches[self.names[0]]
        return routes if sequences == 1 else routes.reshape([sequences, -1, *routes.shape[1:]])

    @property
    def micro_batches(self) -> list[paddle.Tensor]:
        """`[tokens, layers, k]` for each pass."""
        by_router = self._all_passes()
        _require_equal({name: len(each) for name, each in by_router.items()}, "passes")
        return [
            _side_by_side({name: each.rows for name, each in zip(self.names, same, strict=True)})
            for same in zip(*by_router.values(), strict=True)
        ]

    def _all_passes(self) -> dict[str, list[_Pass]]:
        for name, passes in self._passes.items():
            if not passes:
                raise ValueError(
                    f"{name} did not run. To leave a router out, "
                    "pass a list of the other layers as the model"
                )
        return self._passes

    def _add(self, name: str, layer: RoutedLayer, indices: paddle.Tensor, call: Call) -> None:
        # If padding is routed like real tokens, its experts are recorded too.
        if call.mask is not None and layer.spread_masked and len(indices):
            real = call.mask.unsqueeze(1).expand(indices.shape)
            indices = paddle.where(real, indices, paddle.full_like(indices, NO_ROUTE))
        passes, sub_batch = self._passes[name], call.layout.sub_batch
        if not (passes and sub_batch and sub_batch.start):
            passes.append(_Pass(call.layout))
            if name == self.names[0]:
                callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(None))
                self._is_of_beam_search |= any(each in _BEAM_SEARCHES for each in callers)
        rows = indices.astype(self._dtype).reshape([len(indices), 1, indices.shape[1]])
        passes[-1].calls.append(rows)


class _Pass:
    """One router's choices in one forward pass, which may call it once for each sub-batch."""

    def __init__(self, layout: TokenLayout) -> None:
        self.sequences, self._sub_batch = layout
        self.calls: list[paddle.Tensor] = []

    @property
    def rows(self) -> paddle.Tensor:
        """`[tokens, 1, k]`."""
        return _lengthwise(self.calls, self._sub_batch.rows) if self._sub_batch else self.calls[0]


def _by_sequence(name: str, passes: list[_Pass]) -> tuple[int, paddle.Tensor]:
    """The number of sequences decoded together, and the routes ordered sequence by sequence."""
    rows, batches = [each.rows for each in passes], {each.sequences for each in passes}
    steps = {len(each) for each in rows[1:]}
    is_one_sequence = batches == {1} or (batches <= {None, 1} and steps <= {0, 1})
    if is_one_sequence or len(passes) == 1:
        return 1, _join(rows, 0)
    if len(batches) == 1 and steps == batches:  # Each step added one token to each sequence.
        return len(rows[1]), _lengthwise(rows, len(rows[1]))
    sizes = ", ".join(str(len(each)) for each in rows[:4]) + ", ..." * (len(rows) > 4)
    raise ValueError(
        f"{name} saw passes of {sizes} tokens, and nothing shows which sequence each token belongs "
        "to. Use recording.micro_batches, which keeps the passes apart, or decode one batch in "
        "each recording and give the routers tokens of shape [batch, sequence]"
    )


def _lengthwise(pieces: list[paddle.Tensor], sequences: int) -> paddle.Tensor:
    """Joins pieces of shape `[tokens, 1, k]`, each of which holds a part of every sequence."""
    rest = pieces[0].shape[1:]
    stretches = [each.reshape([sequences, -1, *rest]) for each in pieces]
    return paddle.concat(stretches, 1).reshape([-1, *rest])


def _side_by_side(by_router: dict[str, paddle.Tensor]) -> paddle.Tensor:
    _require_equal({name: len(each) for name, each in by_router.items()}, "tokens")
    return _join(list(by_router.values()), 1)


def _join(tensors: list[paddle.Tensor], axis: int) -> paddle.Tensor:
    """Like `concat`, which fails on empty tensors in Paddle 3.0."""
    if filled := [each for each in tensors if len(each)]:
        return paddle.concat(filled, axis)
    shape = list(tensors[0].shape)
    shape[axis] *= len(tensors)
    return paddle.empty(shape, tensors[0].dtype)


def _require_equal(counts: dict[str, int], unit: str) -> None:
    (first, expected), *others = counts.items()
    for name, count in others:
        if count != expected:
            raise ValueError(f"{first} saw {expected} {unit}, but {name} saw {count}")
