"""gpu_check.py's part for the split. Its rule in Python gives the right answers."""

import time

from gpu_frameworks import Framework

from paddle_qb.kernels.abi import Library
from tests.support import split_cases
from tests.support.split_cases import SplitCall, SplitCase, check_split

SHAPES = [(64, 8, 1), (256, 32, 1), (256, 64, 2)]  # experts, ranks, spare slots
TOP_K, RANKS_PER_NODE, CALLS, ROUNDS = 8, 8, 20, 5


def all_cases() -> list[SplitCase]:
    return [*split_cases.small_cases(), *split_cases.random_cases(200), *split_cases.large_cases()]


def check(framework: Framework, library: Library, *, few: bool = False) -> str:
    cases = list(split_cases.small_cases() if few else all_cases())
    for case in cases:
        check_split(library, case, framework)
    return f"{len(cases)} cases give the rule's slots"


def benchmark(framework: Framework, library: Library, tokens: int) -> None:
    print("\n| The split: experts, ranks, spare slots | us, with no all-gather |\n|---|---|")
    for shape in SHAPES:
        case, seconds = SplitCase(*shape, RANKS_PER_NODE, tokens * TOP_K), []
        call = SplitCall(library, case, 0, framework)
        for _ in range(ROUNDS):
            framework.synchronize()
            start = time.perf_counter()
            for _ in range(CALLS):
                call.count().assign()
            framework.synchronize()
            seconds.append(time.perf_counter() - start)
        print(f"| {', '.join(map(str, shape))} | {min(seconds) / CALLS * 1e6:.0f} |")
