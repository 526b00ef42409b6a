"""The cache of native builds never hands out a build of other sources or flags."""

import shutil

import pytest

from tests.support import builds

COMPILER = """#!/bin/sh
[ "$1" = --version ] && exit
echo compiled >> "$0.log"
cat "$(dirname "$2")/../shared.h" > "$4" && echo "a note"
"""


@pytest.fixture
def build(tmp_path, monkeypatch):
    """Returns the output, and how often the compiler has run."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "csrc" / "cpu").mkdir(parents=True)
    (tmp_path / "csrc" / "cpu" / "main.cpp").touch()
    (tmp_path / "csrc" / "shared.h").write_text("one")
    (compiler := tmp_path / "compiler").write_text(COMPILER)
    compiler.chmod(0o755)

    def build(flag="-O1", root=tmp_path):
        source, output = root / "csrc" / "cpu" / "main.cpp", tmp_path / "out"
        assert builds.run([compiler, flag, source, "-o", output]) == "a note\n"
        return output.read_text(), (tmp_path / "compiler.log").read_text().count("compiled")

    return build


def test_only_other_flags_or_a_changed_header_build_again(build, tmp_path):
    shutil.copytree(tmp_path / "csrc", tmp_path / "copy" / "csrc")
    assert [build(), build(), build(root=tmp_path / "copy")] == [("one", 1)] * 3
    assert build("-O2") == ("one", 2)
    (tmp_path / "csrc" / "shared.h").write_text("two")
    assert build() == ("two", 3)


def test_a_failed_build_is_not_kept(build, tmp_path):
    (tmp_path / "csrc" / "shared.h").unlink()
    with pytest.raises(AssertionError, match=r"shared\.h"):
        build()
    assert not list(builds.cache_folder().iterdir())
