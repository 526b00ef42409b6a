"""`run_splits.py LIBRARY` checks a sanitized library's split in a process of its own."""

import sys

from paddle_qb.kernels.abi import Library
from tests.single_card.cuda.emulated import Gpu
from tests.support.split_cases import check_split, small_cases


def main(path):
    Gpu.of(path).thread_limit = 64  # Two warps are the fewest that share a block's work.
    for case in small_cases():
        print(case, flush=True)
        check_split(Library(path), case)


if __name__ == "__main__":
    main(*sys.argv[1:])
