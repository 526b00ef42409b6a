"""PyTorch's bare router, for `tools/bench.py router --torch PYTHON`.

It runs as a process of its own, since Paddle and PyTorch seldom share an environment. For each
request on stdin it prints the CPU seconds of one forward and backward pass, so that its rounds
take turns with ours.
"""

import functools
import json
import sys
import time
from collections.abc import Callable

import torch

LEAST_SECONDS = 0.02


@functools.lru_cache(maxsize=2)  # eager and compiled
def one_pass(
    tokens: int, experts: int, top_k: int, score: str, renormalize: bool, scale: float, mode: str
) -> Callable[[], object]:
    def router(logits: torch.Tensor) -> torch.Tensor:
        """The ops of `bench.bare_router`, one for one."""
        weights, _ = (logits.sigmoid() if score == "sigmoid" else logits.softmax(-1)).topk(top_k)
        if renormalize:
            weights = weights / weights.sum(-1, keepdim=True)
        return weights if scale == 1 else weights * scale

    if mode == "compiled":
        torch.compiler.reset()  # or it would give up on this function after eight shapes
        router = torch.compile(router, dynamic=False, fullgraph=True)
    logits, upstream = torch.randn(tokens, experts, requires_grad=True), torch.randn(tokens, top_k)
    torch.autograd.grad(router(logits), logits, upstream)
    return lambda: torch.autograd.grad(router(logits), logits, upstream)


def main() -> None:
    torch.set_num_threads(1)
    print(torch.__version__, flush=True)
    for request in sys.stdin:
        call = one_pass(**json.loads(request))
        start, calls = time.process_time(), 0
        while (elapsed := time.process_time() - start) < LEAST_SECONDS or not calls:
            call()
            calls += 1
        print(elapsed / calls, flush=True)


if __name__ == "__main__":
    main()
