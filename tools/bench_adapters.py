"""What attaching adds to one forward call of a framework's router: python tools/bench_adapters.py

Paddle prints each op that it dispatches, so the counts need no GPU. Ops that only allocate or make
a view launch nothing.
"""

import os
import re
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple
from unittest import mock

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))

MODELS = ("deepseek", "ernie", "ernie-vl", "qwen3", "gpt-oss")
MODES = {
    "stock": None,
    "observed": {"observe": True},
    "with a shadow": {"observe": True, "shadow": True},
    "balanced": {},
}
NO_LAUNCH = {"empty", "reshape", "flatten", "unsqueeze", "slice", "transpose", "view_shape"}
READS = ("numpy", "item", "tolist", "__bool__", "__float__", "__int__")


class Cost(NamedTuple):
    ops: int  # of Paddle's
    launches: int  # Paddle's and ours
    kernel_calls: int  # ours
    syncs: int


def measure() -> dict[tuple[str, str], Cost]:
    """By kind of router and mode."""
    command = [sys.executable, __file__, "--trace"]
    environment = os.environ | {"GLOG_vmodule": "api=6"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr[-2000:])
    costs = {}
    for kind, mode, text in re.findall(r"BEGIN (.+?)/(.+?)\n(.*?)END", done.stderr, re.S):
        ops = re.findall(r"(\w+) API kernel key", text)
        ours = text.count("OUR KERNEL")
        launches = sum(op not in NO_LAUNCH for op in ops) + ours + text.count("TRITON")
        costs[kind, mode] = Cost(len(ops), launches, ours, text.count("SYNC"))  # of the last call
    return costs


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def announcing(text: str, function: Callable) -> Callable:
    return lambda *args, **kwargs: say(text) or function(*args, **kwargs)


def router_kinds() -> Iterator[tuple[str, Callable]]:
    """Each builder returns a model, the layer to measure, and a padded batch."""
    import paddle

    from tests.support.families import tiny_batch, tiny_model
    from tests.support.fleet_router import StandInRouter, hidden_states, make_router

    def fleet() -> tuple:
        router = make_router(stand_in=StandInRouter, topk_method="noaux_tc", moe_topk_fusion=True)
        return router, router, {"hidden": hidden_states(32), "input_ids": paddle.arange(32)[None]}

    def formers(name: str) -> tuple:
        model, batch = tiny_model(name), tiny_batch(name, 2)
        batch["input_ids"][0, 20:] = 0
        return model, model.model.layers[1].mlp, batch  # The first layer works out the masks.

    yield "PaddleFleet, fused", fleet
    for name in MODELS:
        yield name, lambda name=name: formers(name)


def trace() -> None:
    import paddle

    import paddle_qb as qb
    from paddle_qb.kernels.native import NativeRouter
    from tests.support.fleet_router import FusedTopK

    mock.patch.object(FusedTopK, "launch", announcing("TRITON", FusedTopK.launch)).start()
    for name in "route", "count":
        setattr(NativeRouter, name, announcing("OUR KERNEL", getattr(NativeRouter, name)))
    for name in READS:
        setattr(paddle.Tensor, name, announcing("SYNC", getattr(paddle.Tensor, name)))
    for kind, build in router_kinds():
        for mode, options in MODES.items():
            model, layer, batch = build()
            has_bias = any("correction_bias" in key for key in model.state_dict())
            if not has_bias and mode not in ("stock", "observed"):
                continue
            if options is not None:
                qb.attach(model, **options)
            model(**batch)  # The first call proves the kernel.
            layer.register_forward_pre_hook(lambda *_, name=f"{kind}/{mode}": say(f"BEGIN {name}"))
            layer.register_forward_post_hook(lambda *_: say("END"))
            model(**batch)


def main() -> None:
    costs = measure()
    others = list(MODES)[1:]
    print(f"| More ops / launches / syncs than stock | {' | '.join(others)} |\n|---|---|---|---|")
    for kind in dict.fromkeys(kind for kind, _ in costs):
        stock, cells = costs[kind, "stock"], []
        for cost in (costs.get((kind, mode)) for mode in others):
            more = [] if cost is None else [x - y for x, y in zip(cost, stock, strict=True)]
            cells.append(" / ".join(f"{each:+}" for each in more[:2] + more[3:]))
        print(f"| {kind} | {' | '.join(cells)} |")


if __name__ == "__main__":
    trace() if "--trace" in sys.argv else main()
