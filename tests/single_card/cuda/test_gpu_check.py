"""tools/gpu_check.py with the emulator for a GPU: all but the frameworks' own CUDA calls."""

import importlib
import os
import subprocess
import sys

import numpy as np
import pytest

from paddle_qb.kernels import toolchain
from paddle_qb.kernels.abi import Library
from tests.single_card.cuda.emulated import SOURCES
from tests.support import builds
from tests.support.cases import Case, routing_of

TOOLS = SOURCES.parents[2] / "tools"
STREAM = 0x1230


def test_without_a_gpu_it_says_so_in_one_line(tmp_path):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, TOOLS / "gpu_check.py"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.startswith("gpu_check: no GPU: ")
    assert done.stderr.count("\n") == 1


@pytest.fixture
def tool(monkeypatch):
    monkeypatch.syspath_prepend(TOOLS)
    tool = importlib.import_module("gpu_check")
    monkeypatch.setattr(tool, "require_a_gpu", lambda: None)
    return tool


def launch_as_on_a_gpu(monkeypatch):
    """RouterKernel then gives CPU tensors a stream and a workspace, and tests the library again."""
    native = importlib.import_module("paddle_qb.kernels.native")

    class OnGpu(native.NativeRouter):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self._gpu = 0

    for module in ("dispatch", "self_test"):
        monkeypatch.setattr(f"paddle_qb.kernels.{module}.NativeRouter", OnGpu)
    monkeypatch.setattr(native, "current_stream", lambda device: STREAM)
    monkeypatch.setattr("paddle_qb.kernels.fallback._faults", {})


@pytest.fixture(params=[pytest.param(name, marks=pytest.mark.slow) for name in ("paddle", "torch")])
def framework(request, tool, monkeypatch, library_path, gpu):
    """The real framework on CPU tensors, and the tool cut down to a few small cases."""
    pytest.importorskip(request.param)

    class OnTheCpu(tool.FRAMEWORKS[request.param]):
        def use_gpu(self):
            return True

        def gpu(self):
            return "Emulated GPU", (9, 0)

        def stream(self):
            return STREAM

        def synchronize(self):
            pass

        def capture(self, call):
            return call

        def compiled(self, router, *inputs):
            return router  # PyTorch's compiler would take minutes

    for name in list(tool.FRAMEWORKS):
        monkeypatch.setitem(tool.FRAMEWORKS, name, OnTheCpu)
    if request.param == "paddle":
        importlib.import_module("paddle").set_device("cpu")
        launch_as_on_a_gpu(monkeypatch)
    some = list(tool.few_cases())[:80:6]
    assert {case.dtype for case in some} == {"float32", "bfloat16", "float16"}
    cuts = {"all_cases": lambda: some, "few_cases": lambda: some[:2], "CALLS": 1, "ROUNDS": 1}
    for name, value in cuts.items():
        monkeypatch.setattr(tool, name, value)
    monkeypatch.setattr(toolchain, "build_cuda", lambda folder, architectures: library_path)
    update = tool.gpu_check_update
    monkeypatch.setattr(update, "cpu_library", lambda: Library(toolchain.library_path("cpu")))
    monkeypatch.setattr(update.update_cases, "all_cases", update.update_cases.small_cases)
    monkeypatch.setattr(update, "benchmark", lambda *_: print("End of a step"))
    split = tool.gpu_check_split
    cuts = {"all_cases": split.split_cases.small_cases, "SHAPES": [(8, 4, 1)], "CALLS": 1}
    for name, value in cuts.items():
        monkeypatch.setattr(split, name, value)
    monkeypatch.setattr(tool, "BENCHMARK_SHAPES", [(64, 8, 1, 1), (64, 8, 8, 4)])
    monkeypatch.setenv("PADDLE_QB_KERNEL", "native")
    gpu.thread_limit = 128
    return OnTheCpu()


@pytest.fixture
def sanitizer(tmp_path, monkeypatch):
    """A compute-sanitizer that notes its arguments, and finds an error under the tool $FAULTY."""
    script = tmp_path / "compute-sanitizer"
    script.write_text(
        f'#!/bin/sh\necho "$@" >> {tmp_path}/calls\n'
        '[ "$2" != "$FAULTY" ] || { echo "1 hazard"; exit 1; }\n'
    )
    script.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    return tmp_path / "calls"


def test_it_checks_sanitizes_and_prints_the_table(tool, framework, sanitizer, gpu, capsys):
    assert tool.main(["--tokens", "8"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[:9] == [
        f"Emulated GPU (compute capability 9.0), {framework.name}",
        "Routing: 14 cases give the reference's integers, weights and gradients",
        "Counting: 8 cases give the reference's loads",
        "End of step: 6 cases give the CPU's bits",
        "Split: 5 cases give the rule's slots",
        "CUDA graph: a captured call counts once at each replay",
        *("memcheck: clean", "racecheck: clean", "synccheck: clean"),
    ]
    table = [line for line in lines if line.startswith("|")]
    assert table[0] == "| E, k | 64, 8 | 64, 8, 4 of 8 groups |"
    assert len(table) == 2 + 5 + 5 * 2 + 1 + 3 and "nan" not in "".join(table)
    assert table[-1].startswith("| 8, 4, 1 | ")
    assert lines[-1] == "End of a step"
    assert gpu.launch_stream == STREAM

    watched = sanitizer.read_text().splitlines()[0].split("gpu_check.py ")[1]
    assert tool.main(watched.split()) == 0
    titles = [line.split(" cases")[0] for line in capsys.readouterr().out.splitlines()]
    assert titles == ["Routing: 2", "Counting: 8", "End of step: 6", "Split: 5"]


def test_a_sanitizers_finding_fails_the_run(tool, framework, sanitizer, monkeypatch, capsys):
    monkeypatch.setattr(tool, "BENCHMARK_SHAPES", [])
    monkeypatch.setenv("FAULTY", "racecheck")
    assert tool.main([]) == 1
    assert "racecheck: FAILED: exit status 1\n1 hazard" in capsys.readouterr().out


def test_a_wrong_answer_fails_the_run_and_is_not_timed(
    tool, framework, sanitizer, monkeypatch, capsys
):
    monkeypatch.setattr(tool.Call, "forward", lambda call: call)
    assert tool.main([]) == 1
    output = capsys.readouterr().out
    assert "Routing: FAILED: Case(" in output
    assert "CUDA graph: FAILED" in output
    assert "Microseconds" not in output


def test_the_router_that_is_timed_does_the_whole_job(tool, framework, library, gpu):
    case = Case(routing_of((64, 8, 8, 4)), "logits", 9, weighting=tool.WEIGHTING)
    given, route = case.inputs(), framework.our_router(library, case.routing, case.weighting)
    logits, gpu.launches = framework.leaf(given.scores), 0
    weights = route(logits, framework.upload(given.bias))
    gradient = framework.grad(weights, logits, framework.upload(case.weights_grad()))
    case.assert_weighed(
        case.expected().indices, *map(framework.download, (weights.detach(), gradient))
    )
    assert gpu.launches == 3


def test_the_plain_ops_do_the_whole_job(framework):
    case = Case(routing_of((64, 8, 8, 4), "k3"))
    given, counts = case.inputs(), framework.upload(np.zeros((64, 1000), np.int32))
    scores, bias = framework.upload(given.scores), framework.upload(given.bias)
    indices = framework.plain_ops(scores, bias, case.routing, counts)
    np.testing.assert_array_equal(framework.download(indices), case.expected().indices)
    assert (framework.download(counts).sum(1) == case.tokens).all()


@pytest.mark.slow
def test_a_gpu_that_nvcc_does_not_know_gets_ptx(tool, nvcc, monkeypatch, tmp_path):
    run, ptx = toolchain._run, "-gencode=arch=compute_80,code=compute_80"
    monkeypatch.setattr(toolchain, "_run", lambda x: (builds.run if ptx in x else run)(x))
    monkeypatch.setattr(toolchain, "ARCHITECTURES", (80,))
    tool.Library(tool.build(tmp_path, (99, 0)))
    assert "code=compute_80" in toolchain.build_record("cuda", tmp_path)["command"]


def test_without_nvcc_it_says_so_in_one_line(tool, monkeypatch, capsys):
    class WithAGpu:
        name = "Paddle"

        def gpu(self):
            return "A GPU", (9, 0)

    monkeypatch.setattr(tool, "first_with_a_gpu", lambda names: ("paddle", WithAGpu()))
    monkeypatch.setenv("CUDACXX", "/nowhere/nvcc")
    assert tool.main([]) == 2
    assert capsys.readouterr().err == "gpu_check: no nvcc was found\n"


def test_without_a_framework_it_says_so_in_one_line(tool, monkeypatch, capsys):
    for name in tool.FRAMEWORKS:
        monkeypatch.setitem(sys.modules, name, None)
    assert tool.main([]) == 2
    assert capsys.readouterr().err.endswith("no CUDA build of paddle or torch can use it\n")
