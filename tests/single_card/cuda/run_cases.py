"""`run_cases.py LIBRARY SUITE...` checks an emulated library in a process of its own."""

import sys
from dataclasses import replace

from paddle_qb.kernels.abi import Library
from paddle_qb.kernels.routing import Weighting
from tests.single_card.cuda.emulated import Gpu
from tests.support import cases
from tests.support.cases import Case, routing_of
from tests.support.library_calls import check_case, check_count


def every_branch():
    """A few small cases that between them reach every barrier, dtype and method."""
    yield Case(routing_of((40, 3, 4, 2)), "not_finite", tokens=261, masked=True)
    yield Case(
        routing_of((70, 3, 7, 2)), "logits", 5, weighting=Weighting("softmax"), control=(7, 1)
    )
    yield Case(
        routing_of((300, 33, 1, 1), "k3", 700),
        "ties",
        5,
        "float16",
        jitter_step=1,
        weighting=Weighting("softmax"),
    )
    yield Case(
        routing_of((1056, 2, 33, 2), "k3", 9), "skewed", 3, "bfloat16", weighting=Weighting()
    )


def every_shape(kinds, max_scores):
    """Each shape with each kind of scores, the two methods taking turns."""
    swept = list(cases.sweep(kinds=kinds, max_scores=max_scores))
    for turn, both_methods in enumerate(zip(swept[::2], swept[1::2], strict=True)):
        yield both_methods[turn % 2]


def few_bins(case):
    """ThreadSanitizer's time goes on clearing and flushing bins, and every bin is treated alike."""
    bins = case.routing.num_bins if case.routing.method == "margin" else 37
    return replace(case, routing=replace(case.routing, num_bins=bins))


# name: (cases, threads a block). ThreadSanitizer's cost grows as the square of the threads.
SUITES = {
    "branches": (every_branch(), 128),
    "whole blocks": (every_branch(), 1024),
    "addresses": (every_shape(["ties", "not_finite", "wild_bias"], 10_000), 128),
    "races": (map(few_bins, every_shape(["skewed"], 1000)), 128),
}


def main(path, *suites):
    library, gpu = Library(path), Gpu.of(path)
    gpu.shared_limit, gpu.multiprocessors = 64 << 10, 8  # so that two blocks share a tile
    for suite in suites:
        suite_cases, gpu.thread_limit = SUITES[suite]
        for case in suite_cases:
            print(case, flush=True)
            check_case(library, case)
    if "branches" not in suites:
        for case in cases.counting_cases():
            check_count(library, *case)


if __name__ == "__main__":
    main(*sys.argv[1:])
