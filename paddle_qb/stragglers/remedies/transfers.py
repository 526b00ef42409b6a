"""Moves activations and gradients between pipeline stages, beside the compute stream."""

import functools
import itertools
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeAlias

import paddle
import paddle.distributed as dist

from paddle_qb._compat import PipelineEngine
from paddle_qb.stragglers.pipeline import BACKWARDS, FORWARDS, Kind
from paddle_qb.stragglers.plan.schedule import Schedule

Tensors: TypeAlias = paddle.Tensor | tuple[paddle.Tensor, ...]


class Overlapped:
    """One step's transfers, with receives posted ahead and sends left to finish by themselves.

    The engine still sends the first activations, since that tells the receiver their shapes.
    """

    def __init__(self, engine: PipelineEngine, schedule: Schedule):
        self._engine = engine
        self._channels = open_channels(engine.hybrid_group)
        # No link can have more micro-batches in flight than the first stage holds.
        self._window = schedule.in_flight[0]
        self._unposted = schedule.micro_batches - 1
        self._incoming: _Shapes | None = None
        self._outgoing: _Shapes | None = None

    def recv_forward(self) -> Tensors:
        channel = self._channels[Kind.FORWARD_RECV]
        inputs = channel.take() if self._incoming else self._engine.recv_forward()
        self._incoming = self._incoming or _Shapes.of(inputs)
        while self._unposted and len(channel.pending) < self._window:
            channel.post(self._incoming.empty())
            self._unposted -= 1
        return inputs

    def send_forward(self, outputs: Tensors) -> None:
        shapes = _Shapes.of(outputs)
        if self._outgoing is None:
            self._engine.send_forward(outputs)
            self._outgoing = shapes
        elif shapes == self._outgoing:
            self._send(Kind.FORWARD_SEND, outputs)
        else:
            raise ValueError(
                "overlap needs a step's micro-batches to be of one shape, but this stage gave "
                f"{self._outgoing} and then {shapes}"
            )
        self._channels[Kind.BACKWARD_RECV].post(shapes.of_gradients().empty())

    def recv_backward(self) -> Tensors:
        return self._channels[Kind.BACKWARD_RECV].take()

    def send_backward(self, gradients: Tensors) -> None:
        self._send(Kind.BACKWARD_SEND, gradients)

    def finish(self) -> None:
        for channel in self._channels.values():
            while channel.pending:
                channel.take()

    def _send(self, kind: Kind, tensors: Tensors) -> None:
        channel = self._channels[kind]
        # An alias keeps the data alive when the engine releases its output.
        channel.post(tuple(tensor.detach().contiguous() for tensor in _each(tensors)))
        if len(channel.pending) > self._window:
            channel.take()


class _Channel:
    """One end of one direction of a link. It has its own group, so no other link delays it."""

    def __init__(self, group: Any, peer: int, sends: bool):
        self._group, self._peer, self._sends = group, peer, sends
        # NCCL gives each group a stream. Gloo blocks its caller, so a thread waits instead.
        self._thread = ThreadPoolExecutor(1) if dist.get_backend(group) == "GLOO" else None
        self.pending: deque[tuple[Tensors, list[Callable[[], Any]]]] = deque()

    def post(self, tensors: Tensors) -> None:
        self.pending.append((tensors, [self._start(tensor) for tensor in _each(tensors)]))

    def take(self) -> Tensors:
        """The oldest transfer's tensors, once it is done."""
        tensors, waits = self.pending.popleft()
        for wait in waits:
            wait()
        return tensors

    def _start(self, tensor: paddle.Tensor) -> Callable[[], Any]:
        transfer = dist.isend if self._sends else dist.irecv
        start = functools.partial(transfer, tensor, self._peer, self._group)
        if self._thread is None:
            return start().wait
        return self._thread.submit(lambda: start().wait()).result


@functools.cache
def open_channels(hybrid: Any) -> dict[Kind, _Channel]:
    """This rank's channels. The first call makes groups, and so must be made by every rank."""
    channels, me = {}, dist.get_rank()
    for pipeline in hybrid.topology().get_comm_list("pipe"):
        for link, way in itertools.product(itertools.pairwise(pipeline), (FORWARDS, BACKWARDS)):
            group = dist.new_group(list(link))
            if me in link:
                sender, receiver = link[:: way.hop]
                sends = me == sender
                channel = _Channel(group, receiver if sends else sender, sends)
                # NCCL connects on first use, and blocks until both ends arrive. So connect now.
                channel.post(paddle.zeros([1]))
                channel.take()
                channels[way.send if sends else way.recv] = channel
    return channels


class _Spec(NamedTuple):
    shape: list[int]
    dtype: Any
    stop_gradient: bool
    key: str | None  # the engine's name for a tensor that came from a dict

    def empty(self) -> paddle.Tensor:
        tensor = paddle.empty(self.shape, self.dtype)
        tensor.stop_gradient = self.stop_gradient
        if self.key is not None:
            tensor.key = self.key
        return tensor


class _Shapes(NamedTuple):
    """All that a receiver must know to make room for a transfer."""

    specs: list[_Spec]
    is_tuple: bool

    @classmethod
    def of(cls, tensors: Tensors) -> "_Shapes":
        specs = [
            _Spec(list(t.shape), t.dtype, t.stop_gradient, getattr(t, "key", None))
            for t in _each(tensors)
        ]
        return cls(specs, isinstance(tensors, tuple))

    def of_gradients(self) -> "_Shapes":
        needed = [spec for spec in self.specs if not spec.stop_gradient]
        specs = [spec._replace(stop_gradient=True, key=None) for spec in needed]
        return _Shapes(specs, self.is_tuple)

    def empty(self) -> Tensors:
        tensors = tuple(spec.empty() for spec in self.specs)
        return tensors if self.is_tuple else tensors[0]

    def __str__(self) -> str:
        return ", ".join(f"{spec.dtype} {spec.shape}" for spec in self.specs)


def _each(tensors: Tensors) -> tuple[paddle.Tensor, ...]:
    return tensors if isinstance(tensors, tuple) else (tensors,)
