"""The CPU kernel is clean under the sanitizers, on every instruction set that this machine has."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from paddle_qb.kernels import toolchain
from tests.support import builds

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")]

# suite: (sanitizers, runtime)
SUITES = {
    "addresses": ("address,undefined,float-cast-overflow", "libasan.so"),
    "races": ("thread", "libtsan.so"),
}


def test_the_kernel_is_clean(request, tmp_path):
    """Side by side, as compiling takes most of the time."""
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda suite: check(suite, tmp_path, request.config.rootpath), SUITES))


def check(suite, folder, root):
    sanitizers, runtime = SUITES[suite]
    library = folder / f"{suite}.so"
    flags = ["-O1", "-g1", f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all"]
    builds.run(toolchain.cpu_command(["g++"], library, flags=flags))
    environment = {
        "LD_PRELOAD": " ".join(map(path_of, [runtime, "libstdc++.so"])),
        "ASAN_OPTIONS": "detect_leaks=0",  # Python frees little at exit
        "TSAN_OPTIONS": "halt_on_error=1",
        "OPENBLAS_NUM_THREADS": "1",
    }
    done = subprocess.run(
        [sys.executable, "-m", "tests.single_card.kernels.run_cases", suite, library],
        cwd=root,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stdout[-200:] + done.stderr


def path_of(library):
    return subprocess.check_output(["g++", f"-print-file-name={library}"], text=True).strip()
