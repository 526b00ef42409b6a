"""`run_updates.py LIBRARY` checks a sanitized library's end of a step in a process of its own."""

import sys

from paddle_qb.kernels import toolchain
from paddle_qb.kernels.abi import Library
from tests.single_card.cuda.emulated import Gpu
from tests.support.update_cases import Update, assert_same_bits, small_cases


def main(path):
    library, on_cpu = Library(path), Library(toolchain.library_path("cpu"))
    Gpu.of(path).thread_limit = 32  # ThreadSanitizer's cost grows as the square of the threads.
    for case in small_cases():
        print(case, flush=True)
        assert_same_bits(Update(library, case)().results(), Update(on_cpu, case)().results())


if __name__ == "__main__":
    main(*sys.argv[1:])
