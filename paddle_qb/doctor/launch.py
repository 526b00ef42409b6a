"""Which groups a launch would sum its counts over, and a trial of that sum."""

import math
import re

import paddle
import paddle.distributed as dist
from paddle.distributed import fleet

from paddle_qb.parallel.collectives import sum_over
from paddle_qb.parallel.groups import TokenGroup, axis_group, hybrid_group, token_groups

_WORLD_AXES = ("dp", "sharding", "mp", "pp", "sep")
_NESTED_AXES = ("cp", "ep", "moe_sharding")
# Under its default order fleet ignores ep, and hangs on cp.
_EXPERT_ORDER = ["sharding", "moe_sharding", "pp", "sep", "cp", "dp", "ep", "mp"]

_NEVER_SUMMED = {
    "mp": "its ranks route the same tokens, unless the input is sequence-parallel",
    "cp": "it lies inside sharding, so each token would count twice or more",
    "ep": "it regroups ranks whose tokens are counted already",
    "moe_sharding": "it lies inside sharding, and its ranks hold the same experts",
    "pp": "stages hold different layers",
}
_TRIAL_COUNT = 2**40 + 1  # exact in neither float32 nor int32


def read_layout(text: str) -> dict[str, int]:
    """Parse text like `mp=2,sharding=4` into fleet's degrees, and check them against the launch."""
    axes = (*_WORLD_AXES, *_NESTED_AXES)
    given = {}
    for part in text.split(","):
        found = re.fullmatch(r"\s*(\w+?)(?:_degree)?\s*=\s*([1-9][0-9]{0,6})\s*", part)
        if not found or found[1] not in axes:
            raise ValueError(f"--layout takes AXIS=SIZE for {', '.join(axes)}, not {part!r}")
        given[found[1]] = int(found[2])
    layout = dict.fromkeys(axes, 1) | given
    if layout["ep"] > 1 and "moe_sharding" not in given:  # The Trainers work it out like this.
        layout["moe_sharding"] = max(layout["sharding"] * layout["mp"] // layout["ep"], 1)
    ranks = math.prod(layout[axis] for axis in _WORLD_AXES)
    if ranks != dist.get_world_size():
        raise ValueError(
            f"--layout needs {ranks} ranks, but there are {dist.get_world_size()}: "
            "start it under paddle.distributed.launch, as you would your job"
        )
    if any(layout[axis] > 1 for axis in _NESTED_AXES) and not _fits_expert_groups(layout):
        raise ValueError(
            "with cp, ep or moe_sharding, fleet needs dp = sep = 1, ep > 1, "
            "ep x moe_sharding = sharding x mp, and cp and moe_sharding that divide sharding"
        )
    return layout


def start(layout: dict[str, int] | None) -> None:
    if layout and not hybrid_group():
        configs: dict[str, object] = {f"{axis}_degree": layout[axis] for axis in _WORLD_AXES}
        if layout["ep"] > 1:
            configs |= {f"{axis}_degree": layout[axis] for axis in _NESTED_AXES}
            configs["order"] = _EXPERT_ORDER
        strategy = fleet.DistributedStrategy()
        strategy.hybrid_configs = configs
        fleet.init(is_collective=True, strategy=strategy)
    elif not dist.is_initialized():
        dist.init_parallel_env()


def summed_groups(*, sequence_parallel: bool) -> tuple[list[str], bool]:
    """The lines that this rank prints, and whether the trial sum was exact."""
    groups = token_groups(sequence_parallel=sequence_parallel)
    lines = [f"rank {dist.get_rank()} of {dist.get_world_size()}:"]
    lines += [f"  summed: {each.name} {list(each.group.ranks)}: {each.reason}" for each in groups]
    lines += _other_groups(groups)
    trial = paddle.full([1], _TRIAL_COUNT, "int64")
    sum_over(trial, groups)
    shards = math.prod(each.group.nranks for each in groups)
    is_exact = trial.item() == shards * _TRIAL_COUNT
    lines.append(f"  a trial sum over {shards} ranks was {'exact' if is_exact else 'WRONG'}")
    return lines, is_exact


def _other_groups(summed: list[TokenGroup]) -> list[str]:
    lines = []
    for name, reason in _NEVER_SUMMED.items():
        group = axis_group(name)
        if group and all(each.name != name for each in summed):
            lines.append(f"  not summed: {name} {list(group.ranks)}: {reason}")
    return lines


def _fits_expert_groups(layout: dict[str, int]) -> bool:
    return (
        layout["dp"] == layout["sep"] == 1 < layout["ep"]
        and layout["ep"] * layout["moe_sharding"] == layout["sharding"] * layout["mp"]
        and layout["sharding"] % layout["cp"] == layout["sharding"] % layout["moe_sharding"] == 0
    )
