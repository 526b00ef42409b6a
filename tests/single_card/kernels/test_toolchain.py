"""Finding compilers, and building only what is out of date."""

import shutil
import sys

import pytest

from paddle_qb.kernels import toolchain

# Stands in for a compiler: it writes its output, and keeps a line for each time that it compiled.
COMPILER = """#!/bin/sh
case "$1" in
  --version) echo "Cuda compilation tools, release {release}, V{release}.1"; exit;;
  --list-gpu-code) echo {codes}; exit;;
esac
echo compiled >> "$0.log"
for last; do :; done
{compile}
"""


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    sources = shutil.copytree(toolchain.SOURCES, tmp_path / "csrc")
    monkeypatch.setattr(toolchain, "SOURCES", sources)

    def use(release="12.4", codes="sm_80 sm_90", compile='echo library > "$last"'):
        path = tmp_path / "compiler"
        path.write_text(COMPILER.format(release=release, codes=codes, compile=compile))
        path.chmod(0o755)
        monkeypatch.setenv("CXX", str(path))
        monkeypatch.setenv("CUDACXX", str(path))
        return str(path)

    return use


def change_a_source():
    with (toolchain.SOURCES / "rules.h").open("a") as header:
        header.write("\n")


@pytest.mark.parametrize(
    ("codes", "wanted"),
    [("sm_70 sm_80 sm_86", [80]), ("sm_80 sm_90", [80, 90]), ("sm_80 sm_90 sm_100", [80, 90, 100])],
)
def test_the_architectures_are_those_that_nvcc_allows(compiler, tmp_path, codes, wanted):
    command = toolchain.cuda_command(compiler(codes=codes), tmp_path / "out.so")
    built = [word.rpartition("=")[2] for word in command if word.startswith("-gencode")]
    assert built == [*(f"sm_{number}" for number in wanted), "compute_80"]
    assert {"--cudart=static", "-fmad=false"} <= set(command)


def test_an_nvcc_that_is_too_old_is_named(compiler, tmp_path):
    compiler(codes="sm_70 sm_75")
    with pytest.raises(toolchain.BuildError, match="too old"):
        toolchain.build_cuda(tmp_path)


def test_only_a_new_source_or_compiler_builds_again(compiler, tmp_path):
    def compilations():
        toolchain.build_cuda(tmp_path / "built")
        return len((tmp_path / "compiler.log").read_text().split())

    compiler()
    assert [compilations(), compilations()] == [1, 1]
    change_a_source()
    assert compilations() == 2
    compiler(release="12.8")
    assert compilations() == 3
    record = toolchain.build_record("cuda", tmp_path / "built")
    assert toolchain.nvcc_release(record["compiler"]) == (12, 8)


def test_a_failed_build_leaves_its_cause_and_no_stale_library(compiler, tmp_path):
    compiler()
    library = toolchain.build_all(tmp_path)["cuda"]
    compiler(compile="echo note; echo 'error: unsupported GNU version' >&2; exit 1")
    change_a_source()
    assert isinstance(toolchain.build_all(tmp_path)["cuda"], toolchain.BuildError)
    assert not library.exists()
    assert toolchain.build_record("cuda", tmp_path)["error"].endswith("unsupported GNU version")


def test_a_current_library_survives_on_a_machine_without_its_compiler(
    compiler, tmp_path, monkeypatch
):
    compiler()
    library = toolchain.build_all(tmp_path)["cuda"]
    monkeypatch.setenv("CUDACXX", "no-such-nvcc")
    assert str(toolchain.build_all(tmp_path)["cuda"]) == "no nvcc was found"
    assert library.exists()


def test_nvcc_is_found_under_cuda_home(tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "nvcc").symlink_to(sys.executable)
    monkeypatch.delenv("CUDACXX", raising=False)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    assert toolchain.find_nvcc() == str(tmp_path / "bin" / "nvcc")
