"""gpu_check.py's part for the end of a step. The CPU library gives the right answers."""

import functools
import tempfile
import time
from pathlib import Path

from gpu_frameworks import Framework

from paddle_qb.kernels import toolchain
from paddle_qb.kernels.abi import KernelError, Library
from tests.support import update_cases
from tests.support.update_cases import Update, UpdateCase, assert_same_bits, routing_of

LAYERS, EXPERTS, TOP_K, ROUNDS = 92, 896, 16, 5


@functools.cache
def cpu_library() -> Library:
    with tempfile.TemporaryDirectory() as folder:
        return Library(toolchain.build_cpu(Path(folder)))


def check(framework: Framework, library: Library, *, few: bool = False) -> str:
    cases = list(update_cases.small_cases() if few else update_cases.all_cases())
    for case in cases:
        got, wanted = Update(library, case, framework)(), Update(cpu_library(), case)()
        try:
            assert_same_bits(got.results(), wanted.results())
        except AssertionError as error:
            raise KernelError(f"{case!r} differs from the CPU's: {error}") from None
    return f"{len(cases)} cases give the CPU's bits"


def benchmark(framework: Framework, library: Library, layers: int = LAYERS) -> None:
    print(f"\n| End of a step, {layers} layers of {EXPERTS} experts | us, with no all-reduce |")
    print("|---|---|")
    for method in ("margin", "k3"):
        case, seconds = UpdateCase(routing_of(EXPERTS, TOP_K, method), layers), []
        for _ in range(ROUNDS):
            update = Update(library, case, framework)  # anew, since a step clears the counts
            framework.synchronize()
            start = time.perf_counter()
            update()
            framework.synchronize()
            seconds.append(time.perf_counter() - start)
        print(f"| `{method}` | {min(seconds) * 1e6:.0f} |")
