"""Splits each micro-batch's tokens between an expert's copies, to minimize the peak rank load.

A table is `slots [ranks, slots a rank]`, with the expert in each slot and -1 in an empty one. Its
first `experts // ranks` columns hold each expert once, and the others hold copies.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np
import paddle

from paddle_qb._arguments import is_integer
from paddle_qb._compat import Place, current_stream, empty, is_capturing_cuda_graph, same_place
from paddle_qb.kernels import fallback, native, split_abi, split_rule
from paddle_qb.kernels.abi import KernelError
from paddle_qb.kernels.split_abi import MOST_CHOICES, NetworkArgs, SplitArgs
from paddle_qb.kernels.split_network import Network, awkward_table
from paddle_qb.kernels.tensor_checks import check, contiguous, readable, shape_of

Gather = Callable[[paddle.Tensor], paddle.Tensor]


class Split:
    """One rank's part in the split, prepared for one table.

    Creating it uploads the table to the default device, which is a sync. Calls on that device need
    no sync.
    """

    def __init__(
        self, slots: np.ndarray, num_experts: int, rank: int, ranks_per_node: int | None = None
    ) -> None:
        self._network = network = Network(slots, num_experts, ranks_per_node)
        if not (is_integer(rank) and 0 <= rank < network.ranks):
            raise ValueError(f"rank must be from 0 to {network.ranks - 1}, not {rank!r:.80}")
        self._rank = int(rank)
        self._prepare(paddle.empty([1], "int32").place)

    def __call__(self, ids: paddle.Tensor, gather: Gather) -> paddle.Tensor:
        """Maps the experts' `ids [tokens, k]` to flat slots. An id that names no expert becomes -1.

        Args:
            gather: takes this rank's int32 counts `[experts]`, and returns the EP group's
                `[ranks, experts]`. It is called once. Whatever counts it returns, each choice gets
                a slot that holds its expert.
        """
        if (choices := math.prod(shape_of("ids", ids))) > MOST_CHOICES:
            raise ValueError(f"the split takes up to {MOST_CHOICES:,} ids, not {choices:,}")
        if ids.dtype not in (paddle.int64, paddle.int32):
            raise ValueError(f"ids must be int32 or int64, not {ids.dtype}")
        network, place = self._network, ids.place
        if self._switch != fallback.raw_switch() or not same_place(place, self._path.place):
            self._prepare(place)
        path, ids = self._path, contiguous(ids)
        counts = gather(path.count(ids))
        check("the gathered counts", counts, paddle.int32, [network.ranks, network.experts])
        return path.assign(ids, readable(counts, place))

    split = __call__

    def _prepare(self, place: Place) -> None:
        is_plain = fallback.why_plain(_self_test, place, functools.partial(_self_test, place))
        self._path = (_InPython if is_plain else _Native)(self._network, self._rank, place)
        # During a CUDA graph capture, the kernel's self-test may not have run yet.
        self._switch: object = self if is_capturing_cuda_graph() else fallback.raw_switch()


class _Native:
    """Its tensors must be checked, contiguous and on `place`."""

    def __init__(self, network: Network, rank: int, place: Place) -> None:
        self.place, self._library = place, native.library_for(place)
        self._gpu = None if place.is_cpu_place() else place.gpu_device_id()
        self._words = paddle.to_tensor(split_abi.words_of(network), place=place)
        self._args = SplitArgs(NetworkArgs.of(network, self._words.data_ptr()), rank=rank)
        self._counts_shape = [network.experts]
        self._workspace_shape = [split_abi.workspace_words(self._library, self._args.network)]

    def count(self, ids: paddle.Tensor) -> paddle.Tensor:
        args, counts = self._args_for(ids), empty(self._counts_shape, paddle.int32, self.place)
        args.own_counts = counts.data_ptr()
        self._library.call("qb_split_count", args)
        return counts

    def assign(self, ids: paddle.Tensor, counts: paddle.Tensor) -> paddle.Tensor:
        args, slots = self._args_for(ids), empty(ids.shape, ids.dtype, self.place)
        if args.choices:
            # Paddle reuses memory in stream order, so this may be freed before the kernel runs.
            workspace = empty(self._workspace_shape, paddle.int64, self.place)
            args.counts, args.slots = counts.data_ptr(), slots.data_ptr()
            args.workspace = workspace.data_ptr()
            self._library.call("qb_split_assign", args)
        return slots

    def _args_for(self, ids: paddle.Tensor) -> SplitArgs:
        args = SplitArgs.from_buffer_copy(self._args)
        args.choices, args.index_bytes = math.prod(ids.shape), ids.element_size()
        if args.choices:
            args.ids = ids.data_ptr()
        if self._gpu is not None:
            args.device, args.stream = self._gpu, current_stream(self._gpu)
        return args


class _InPython:
    """The fallback. It gives the same integers, but waits while it copies the ids to the CPU."""

    def __init__(self, network: Network, rank: int, place: Place) -> None:
        self.place, self._network, self._rank = place, network, rank

    def count(self, ids: paddle.Tensor) -> paddle.Tensor:
        counts = split_rule.count(ids.numpy(), self._network.experts)
        return paddle.to_tensor(counts, place=self.place)

    def assign(self, ids: paddle.Tensor, counts: paddle.Tensor) -> paddle.Tensor:
        slots = split_rule.assign(self._network, ids.numpy(), counts.numpy(), self._rank)
        return paddle.to_tensor(slots, place=self.place)


def _self_test(place: Place) -> None:
    """Raises KernelError if the kernels cannot launch, or differ from the rule."""
    rng = np.random.default_rng(0)
    # The second table is too large for a GPU's shared memory, so it takes another kernel.
    for network, dtype in ((awkward_table(), np.int64), (awkward_table(own=400), np.int32)):
        experts, rank = network.experts, network.ranks // 2
        likely = [-1, experts, *network.copied, *network.copied[:3], *range(0, experts, 7)][:40]
        ids = rng.choice(likely, (network.ranks, 419, 3)).astype(dtype)
        counts = np.stack([split_rule.count(each, experts) for each in ids])
        own, gathered = (paddle.to_tensor(each, place=place) for each in (ids[rank], counts))
        path = _Native(network, rank, place)
        for name, got, wanted in (
            ("counts", path.count(own), counts[rank]),
            (
                "slots",
                path.assign(own, gathered),
                split_rule.assign(network, ids[rank], counts, rank),
            ),
        ):
            if differences := np.count_nonzero(got.numpy() != wanted):
                raise KernelError(
                    f"the split failed its check on {place}: {differences} of {wanted.size} {name} "
                    "differ from those of its rule in Python"
                )
