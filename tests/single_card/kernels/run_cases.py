"""Checks a CPU library in a process without Paddle: run_cases.py SUITE LIBRARY."""

import ctypes
import itertools
import os
import sys
import time
from pathlib import Path

from paddle_qb.kernels.abi import INSTRUCTION_SETS, Library
from paddle_qb.kernels.routing import Weighting
from tests.support import cases, split_cases, update_cases
from tests.support.library_calls import check_case, check_count

THREADED = [
    cases.Case(
        cases.routing_of((400, 5, 8, 3), method, 256),
        "not_finite",
        1100,
        masked=True,
        weighting=weighting,
        control=(7, 1) if method == "margin" else None,
    )
    for method, weighting in zip(cases.METHODS, [Weighting("softmax"), None], strict=True)
]


def check(library, some_cases, threads=3):
    for case in some_cases:
        print(case, flush=True)
        wanted = case.expected()
        for code in map(INSTRUCTION_SETS.get, library.instruction_sets()):
            check_case(library, case, wanted=wanted, instruction_set=code, threads=threads)


def addresses(library):
    for case in cases.counting_cases():
        check_count(library, *case)
    for case in update_cases.all_cases():
        update_cases.Update(library, case)()
    for case in (*split_cases.small_cases(), *split_cases.random_cases(100)):
        split_cases.check_split(library, case)
    small = {"max_scores": 3000, "seed": 2}
    check(
        library, itertools.chain(cases.sweep(**small), cases.random_cases(100, **small), THREADED)
    )


def races(library):
    check(library, THREADED * 2)


def fork(library):
    check(library, THREADED)
    if child := os.fork():
        sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    check(library, THREADED)
    assert count_threads() >= 3


def leave(library):
    """Runs the C library's exit handlers early, to see what they leave."""
    before = count_threads()
    check(library, THREADED)
    assert count_threads() > before
    ctypes.CDLL(None).__cxa_finalize(None)
    time.sleep(0.2)  # A thread that has been joined is listed a little longer.
    os._exit(count_threads() > before)


def count_threads():
    return len(list(Path("/proc/self/task").iterdir()))


if __name__ == "__main__":
    suites = {"addresses": addresses, "races": races, "fork": fork, "leave": leave}
    suites[sys.argv[1]](Library(sys.argv[2]))
