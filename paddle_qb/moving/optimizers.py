"""Finds an optimizer's state for a weight. Paddle has no public way to do that."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import paddle
from paddle.distributed.communication.group import Group

from paddle_qb._compat import flat_view

_SHARDED = "DygraphShardingOptimizerV2"  # sharding stage 1 with `split_param`
_WRAPPERS = ("HybridParallelOptimizer", "MoEHybridParallelOptimizer", "MixPrecisionOptimizer")
_POWERS = ("beta1_pow_acc", "beta2_pow_acc")
_MASTER = "master weight"


class State(NamedTuple):
    """One of the optimizer's tensors for one weight."""

    flat: paddle.Tensor | None  # this rank's part
    begin: int  # the place in the weight of that part's first value
    dtype: paddle.dtype
    is_scalar: bool = False


class Optimizer:
    """AdamW, by itself or inside fleet's wrappers. It raises for any other."""

    def __init__(self, outermost: Any) -> None:
        *wrappers, adam = _chain(outermost)
        unknown = [each for each in wrappers if type(each).__name__ not in (*_WRAPPERS, _SHARDED)]
        if unknown or type(adam) is not paddle.optimizer.AdamW:
            raise ValueError(
                f"it does not know the state that {type([*unknown, adam][0]).__name__} keeps. It "
                "knows AdamW, alone or under sharding stage 1 with split_param"
            )
        self.outermost, self.innermost = outermost, adam
        self._sharded = next((x for x in wrappers if type(x).__name__ == _SHARDED), None)
        if any(isinstance(each, dict) for each in adam._param_groups):
            raise ValueError(
                "the optimizer has parameter groups, which could treat slots unequally"
            )
        if self._sharded and self._sharded._all_gather_overlap_forward:
            raise ValueError(
                "under stage1_allgather_overlap the weights are in flight between steps"
            )
        if self._sharded and self._sharded.pp_overlap:
            raise ValueError(
                "under pp_sharding_comm_overlap, Paddle sums the experts' gradients over the whole "
                "sharding group, even between ranks that hold different experts"
            )
        if self._sharded and self._sharded.enable_fuse_optimizer_states:
            raise ValueError("fuse_optimizer_states has not been tested with it")

    def is_same(self, other: Any) -> bool:
        return _chain(other)[-1] is self.innermost

    @property
    def is_loading(self) -> bool:
        """`set_state_dict` before the first update only puts the state aside, out of our reach."""
        adam = self.innermost
        is_aside = adam._accumulators_holder or adam._master_weights
        return bool(is_aside) and not any(adam._accumulators.values())

    def treatment_of(self, weight: paddle.Tensor) -> tuple[Any, ...]:
        """The optimizer settings that stay with a slot when its expert moves."""
        decays, ratio = self.innermost._apply_decay_param_fun, self.innermost._lr_ratio
        rate = getattr(weight, "optimize_attr", {}).get("learning_rate")
        return rate, decays and decays(weight.name), ratio and ratio(weight)

    def group_that_splits(self, weight: paddle.Tensor) -> Group | None:
        group = self._buffer_of(weight)._comm_group if self._sharded else None
        return group if group is not None and group.nranks > 1 else None

    def states_of(self, weight: paddle.Tensor) -> dict[str, State]:
        """A weight's states, by names that all ranks share.

        There are none before the first step.
        """
        adam = self.innermost
        if self.is_loading:
            raise ValueError(
                "the optimizer has loaded a state while experts had moved, and cannot use it "
                "before its first update. Load it before training begins"
            )
        if not any(adam._accumulators.values()):
            return {}
        begin, is_here = 0, True
        if self._sharded:
            view = self._buffer_of(weight)._sharding_param_grad_view[weight.name]
            begin = int(view._param_begin - view._index)
            is_here = view._param_begin < view._param_end
        is_narrow = weight.dtype in (paddle.float16, paddle.bfloat16)
        if is_here and not self._sharded:  # It has none yet if it has never had a gradient.
            adam._create_accumulators(paddle.static.default_main_program().global_block(), [weight])
        master = adam._master_weights.get(weight.name)
        key = weight.name if master is None else master.name
        # Sharding updates every weight in every step, so all slots have the same beta powers.
        names = [name for name in adam._accumulators if not (self._sharded and name in _POWERS)]
        tensors = {name: adam._accumulators[name].get(key) for name in sorted(names)}
        if is_narrow and adam._multi_precision:
            tensors[_MASTER] = master
        dtype = paddle.float32 if is_narrow else weight.dtype
        for name, tensor in tensors.items():
            if is_here and (tensor is None or tensor.dtype != dtype):
                raise ValueError(f"the optimizer's {name} of {weight.name} is missing or narrow")
        return {
            name: State(flat_view(tensor) if is_here else None, begin, dtype, name in _POWERS)
            for name, tensor in tensors.items()
        }

    def buffers_scattered_in_backward(self, weights: Sequence[paddle.Tensor]) -> list[Any]:
        """The flat buffers of these weights' gradients, if the job overlaps sharding."""
        if not (self._sharded and self._sharded.comm_overlap):
            return []
        return list({id(buffer): buffer for buffer in map(self._buffer_of, weights)}.values())

    @staticmethod
    def scatter(buffer: Any) -> None:
        """A buffer waits for every weight's gradient in each pass, but an owner may have none."""
        for weight in buffer.params:
            while weight.name in buffer._params_step_dict:
                buffer.add_grad(weight, use_comm=False)
        buffer.comm_grads()

    def _buffer_of(self, weight: paddle.Tensor) -> Any:
        sharded: Any = self._sharded
        return sharded.param2bucket[weight.name][0]


def _chain(outermost: Any) -> list[Any]:
    chain = [outermost]
    while (inner := vars(chain[-1]).get("_inner_opt")) is not None:
        chain.append(inner)
    return chain
