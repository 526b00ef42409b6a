"""Runs a compiler only once for the same sources, flags and compiler, and keeps what it made.

`python tests/support/builds.py g++ ...` does the same as a program, for use as `CXX`. The cache
is `paddle_qb/test-builds` under `XDG_CACHE_HOME`, or under `~/.cache`. It is safe to delete.
"""

import contextlib
import functools
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

_MOST_BUILDS = 64  # One run of the suite uses about 15.
_SOURCES = {".cpp", ".cu"}


def run(command):
    """Runs `COMPILER ... -o OUTPUT`, and returns what it printed. A failure is not kept."""
    command = list(map(str, command))
    *recipe, flag, output = command
    assert flag == "-o", "the output must come last"
    kept = cache_folder() / _digest(recipe)
    if not kept.exists():
        kept.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=kept.parent, prefix=".") as scratch:
            built = Path(scratch, "build")
            built.mkdir()
            (built / "log").write_text(_output_of(*recipe, "-o", built / "output"), "utf-8")
            with contextlib.suppress(OSError):  # Another process has finished the same build.
                built.rename(kept)
        _drop_the_oldest()
    kept.touch()
    shutil.copy(kept / "output", output)
    return (kept / "log").read_text("utf-8")


def cache_folder():
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(home, "paddle_qb", "test-builds")


def _digest(recipe):
    """Paths count by their contents, so a copy of the sources finds the same build."""
    compiler, *arguments = recipe
    # nvcc runs the C++ compiler too.
    parts = [_version(compiler), _version("g++"), *map(_contents, arguments)]
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()


def _contents(argument):
    path = Path(argument.removeprefix("-I"))
    if argument.startswith("-I"):
        return _digest_of_folder(path)
    if path.suffix in _SOURCES:  # It may include any file of its tree.
        tree = next((each for each in path.parents if each.name == "csrc"), path.parent)
        return f"{path.relative_to(tree)} of {_digest_of_folder(tree)}"
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else argument


def _digest_of_folder(folder):
    digest = hashlib.sha256()
    for file in sorted(filter(Path.is_file, folder.rglob("*"))):
        digest.update(f"{file.relative_to(folder)} {file.stat().st_size}".encode())
        digest.update(file.read_bytes())
    return digest.hexdigest()


@functools.cache
def _version(compiler):
    return _output_of(compiler, "--version")


def _output_of(*command):
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == 0, done.stdout
    return done.stdout


def _drop_the_oldest():
    builds = sorted(cache_folder().glob("[!.]*"), key=os.path.getmtime)
    for build in builds[:-_MOST_BUILDS]:
        shutil.rmtree(build, ignore_errors=True)


if __name__ == "__main__":
    print(run(sys.argv[1:]) if "-o" in sys.argv else _output_of(*sys.argv[1:]), end="")
