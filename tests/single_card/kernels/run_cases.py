"""Checks a CPU library in a process without Paddle: run_cases.py SUITE LIBRARY."""

import itertools
import os
import sys
from pathlib import Path

from paddle_qb.kernels.abi import INSTRUCTION_SETS, Library
from paddle_qb.kernels.routing import Weighting
from tests.support import cases, update_cases
from tests.support.host_library import check_case, check_count

THREADED = [
    cases.Case(
        cases.routing_of((400, 5, 8, 3), method, 256),
        "not_finite",
        1100,
        masked=True,
        weighting=weighting,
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
    assert len(list(Path("/proc/self/task").iterdir())) >= 3


if __name__ == "__main__":
    {"addresses": addresses, "races": races, "fork": fork}[sys.argv[1]](Library(sys.argv[2]))
