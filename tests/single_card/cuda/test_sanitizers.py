"""The CUDA source is clean under the sanitizers, and they would notice if it were not."""

import itertools
import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.single_card.cuda.emulated import SOURCES, build_library

pytestmark = pytest.mark.slow

ROOT = SOURCES.parents[2]
RUNTIMES = {"address,undefined": "libasan.so", "thread": "libtsan.so"}
BARRIER = re.compile(r"__sync(?:threads|warp)\(\);")
BARRIERS = [
    f"{path.name}:{number}"
    for path in sorted((SOURCES / "cuda").iterdir())
    for number, line in enumerate(path.read_text().splitlines(), 1)
    if BARRIER.search(line)
]
SCRIPTS = {"update.cu": "run_updates", "split.cu": "run_splits"}
# name: (file, the right code, the code with a fault when PLANTED is true)
RACES = {
    "plain add in a block": (
        "count.cuh",
        "atomicAdd(&block_memory[experts[i]], 1);",
        "PLANTED ? ++block_memory[experts[i]] : atomicAdd(&block_memory[experts[i]], 1);",
    ),
    "plain add between blocks": (
        "count.cuh",
        "atomicAdd(&bins[bin], count);",
        "PLANTED ? bins[bin] += count : atomicAdd(&bins[bin], count);",
    ),
}
OFF_BY_ONES = {
    "a row too far": ("count.cuh", "rows - 1)", "rows - 1 + PLANTED)"),
    "an expert too far": ("row.cuh", "experts - 1)", "experts - 1 + PLANTED)"),
    "a shared word too far": ("count.cuh", "word < words", "word - PLANTED < words"),
}


def run(library, sanitizer, *suites, planted="", script="run_cases"):
    runtime = subprocess.check_output(["g++", f"-print-file-name={RUNTIMES[sanitizer]}"], text=True)
    environment = {
        "LD_PRELOAD": runtime.strip(),
        "ASAN_OPTIONS": "detect_leaks=0",  # Python frees little at exit
        "TSAN_OPTIONS": "halt_on_error=1",
        "OPENBLAS_NUM_THREADS": "1",
        "PLANTED": planted,
    }
    command = [sys.executable, "-m", f"tests.single_card.cuda.{script}", library, *suites]
    return subprocess.run(
        command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True, timeout=900
    )


def is_planted(name):
    return f'(!strcmp(getenv("PLANTED"), "{name}"))'


def plant_faults(sources):
    """Puts in every fault, each behind a switch, so that one build serves for all."""
    for barrier in BARRIERS:
        name, number = barrier.split(":")
        lines = (sources / name).read_text().splitlines(keepends=True)
        lines[int(number) - 1] = f"if (!{is_planted(barrier)}) {lines[int(number) - 1]}"
        (sources / name).write_text("".join(lines))
    for fault, (name, right, wrong) in itertools.chain(RACES.items(), OFF_BY_ONES.items()):
        text = (sources / name).read_text()
        assert text.count(right) == 1, f"{name} has changed: plant {fault!r} afresh"
        (sources / name).write_text(
            text.replace(right, wrong.replace("PLANTED", is_planted(fault)))
        )


@pytest.fixture(scope="module")
def faulty(emulator, tmp_path_factory):
    folder = tmp_path_factory.mktemp("faulty")
    sources = shutil.copytree(SOURCES, folder / "csrc")
    plant_faults(sources / "cuda")
    return {
        sanitizer: build_library(folder / name, emulator, sources=sources, sanitizer=sanitizer)
        for sanitizer, name in RUNTIMES.items()
    }


# sm_75 reduces a warp by shuffles, so one of the two builds takes that branch.
@pytest.mark.parametrize(
    ("sanitizer", "suite", "architecture"),
    [("address,undefined", "addresses", 75), ("thread", "races", 90)],
)
def test_the_kernels_are_clean(emulator, tmp_path, sanitizer, suite, architecture):
    options = {"sanitizer": sanitizer, "architecture": architecture}
    library = build_library(tmp_path / "clean.so", emulator, **options)
    for result in (
        run(library, sanitizer, suite, "whole blocks"),
        run(library, sanitizer, script="run_updates"),
        run(library, sanitizer, script="run_splits"),
    ):
        assert result.returncode == 0, result.stdout[-200:] + result.stderr


@pytest.mark.parametrize("sanitizer", RUNTIMES)
def test_a_fault_that_is_switched_off_is_not_reported(faulty, sanitizer):
    result = run(faulty[sanitizer], sanitizer, "branches")
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("fault", [*BARRIERS, *RACES])
def test_each_missing_barrier_or_atomic_is_caught(faulty, fault):
    if script := SCRIPTS.get(fault.partition(":")[0]):
        result = run(faulty["thread"], "thread", planted=fault, script=script)
    else:
        result = run(faulty["thread"], "thread", "branches", planted=fault)
    assert result.returncode != 0
    assert "ThreadSanitizer: data race" in result.stderr


@pytest.mark.parametrize("fault", OFF_BY_ONES)
def test_an_off_by_one_is_caught(faulty, fault):
    result = run(faulty["address,undefined"], "address,undefined", "branches", planted=fault)
    assert result.returncode != 0
    assert "AddressSanitizer: heap-buffer-overflow" in result.stderr
