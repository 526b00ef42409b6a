"""Compiles the kernels. It needs only the standard library, as setup.py runs it too.

`python -m paddle_qb.kernels.toolchain` builds them again inside an installed package.
"""

import hashlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

HERE = Path(__file__).resolve().parent
SOURCES = HERE / "csrc"
ARCHITECTURES = (80, 90, 100)
REBUILD_COMMAND = "python -m paddle_qb.kernels.toolchain"


class BuildError(RuntimeError):
    """A compiler is missing or failed. The first line says which."""


def library_path(device: str, folder: Path = HERE) -> Path:
    """`device` is "cpu" or "cuda"."""
    return folder / f"libqb_{device}.so"


def build_record(device: str, folder: Path = HERE) -> dict[str, str]:
    """How the last build went: its `compiler`'s version and a `digest`, or an `error`."""
    try:
        return json.loads(_record_path(library_path(device, folder)).read_text("utf-8"))
    except (OSError, ValueError):
        return {}


def find_cxx() -> list[str] | None:
    """The C++ compiler's command: $CXX if that is set."""
    chosen = shlex.split(os.environ.get("CXX", ""))
    commands = [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]
    return next((command for command in commands if shutil.which(command[0])), None)


def find_nvcc() -> str | None:
    """$CUDACXX if that is set, else the first under $CUDA_HOME, on PATH or in the usual place."""
    if chosen := os.environ.get("CUDACXX"):
        return shutil.which(chosen)
    homes = filter(None, map(os.environ.get, ("CUDA_HOME", "CUDA_PATH")))
    places = [*(f"{home}/bin/nvcc" for home in homes), "nvcc", "/usr/local/cuda/bin/nvcc"]
    return next(filter(None, map(shutil.which, places)), None)


def nvcc_release(version_text: str) -> tuple[int, int] | None:
    """(13, 0) from what `nvcc --version` prints, which a build record keeps as `compiler`."""
    found = re.search(r"release (\d+)\.(\d+)", version_text)
    return (int(found[1]), int(found[2])) if found else None


def supported_architectures(nvcc: str) -> list[int]:
    known = _run([nvcc, "--list-gpu-code"]).split()
    architectures = [number for number in ARCHITECTURES if f"sm_{number}" in known]
    if not architectures:
        raise BuildError(f"{nvcc} is too old: it cannot compile for sm_{ARCHITECTURES[0]}")
    return architectures


def cpu_command(cxx: Sequence[str], output: Path, *, flags: Sequence[str] = ()) -> list[str]:
    return [
        *cxx,
        *("-std=c++17", "-O3", "-ffp-contract=off", "-pthread"),
        *("-shared", "-fPIC", "-fvisibility=hidden"),
        *flags,
        *map(str, sorted(SOURCES.glob("cpu/*.cpp"))),
        *("-o", str(output)),
    ]


def cuda_command(
    nvcc: str, output: Path, *, architectures: Sequence[int] = (), flags: Sequence[str] = ()
) -> list[str]:
    """Builds machine code for each architecture, and the oldest one's PTX for any other GPU."""
    architectures = architectures or supported_architectures(nvcc)
    oldest = min(architectures)
    return [
        nvcc,
        *("-std=c++17", "-O3", "-fmad=false", "--cudart=static", f"-I{SOURCES}"),
        *("-shared", "-Xcompiler=-fPIC,-fvisibility=hidden"),
        *(f"-gencode=arch=compute_{number},code=sm_{number}" for number in architectures),
        f"-gencode=arch=compute_{oldest},code=compute_{oldest}",
        *flags,
        *map(str, sorted(SOURCES.glob("cuda/*.cu"))),
        *("-o", str(output)),
    ]


def build_cpu(folder: Path = HERE) -> Path:
    if not (cxx := find_cxx()):
        raise BuildError("no C++ compiler was found")
    return _build("cpu", folder, cxx, lambda output: cpu_command(cxx, output))


def build_cuda(folder: Path = HERE, *, architectures: Sequence[int] = ()) -> Path:
    if not (nvcc := find_nvcc()):
        raise BuildError("no nvcc was found")
    return _build(
        "cuda",
        folder,
        [nvcc],
        lambda output: cuda_command(nvcc, output, architectures=architectures, flags=["-t0"]),
    )


def build_all(folder: Path = HERE) -> dict[str, Path | BuildError]:
    """Builds what it can. pip hides this output, so a failure is saved and shown at first use."""
    results: dict[str, Path | BuildError] = {}
    folder.mkdir(parents=True, exist_ok=True)
    for device, build in (("cpu", build_cpu), ("cuda", build_cuda)):
        library = library_path(device, folder)
        try:
            results[device] = build(folder)
            print(f"paddle_qb: {library} is up to date")
        except BuildError as error:
            results[device] = error
            print(f"paddle_qb: cannot build the {device} kernel: {error}", file=sys.stderr)
            if not _is_of_these_sources(device, folder):
                library.unlink(missing_ok=True)
                _write_record(library, error=str(error).splitlines()[0])
    return results


def _build(
    device: str, folder: Path, compiler: Sequence[str], command: Callable[[Path], list[str]]
) -> Path:
    library = library_path(device, folder)
    record = {
        "compiler": _run([*compiler, "--version"]),
        "command": shlex.join(command(Path(library.name))).replace(str(SOURCES), "csrc"),
        "digest": _digest(device),
    }
    if library.exists() and build_record(device, folder) == record:
        return library
    folder.mkdir(parents=True, exist_ok=True)
    # The file is replaced, because writing into a library crashes the processes that have loaded
    # it.
    with tempfile.TemporaryDirectory(dir=folder, prefix=".build-") as scratch:
        _run(command(Path(scratch, library.name)))
        Path(scratch, library.name).replace(library)
    _write_record(library, **record)
    return library


def _is_of_these_sources(device: str, folder: Path) -> bool:
    is_current = build_record(device, folder).get("digest") == _digest(device)
    return is_current and library_path(device, folder).exists()


def _digest(device: str) -> str:
    files = sorted([*SOURCES.glob("*.h"), *SOURCES.glob(f"{device}/*.[ch]*")])
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _record_path(library: Path) -> Path:
    return library.with_suffix(".json")


def _write_record(library: Path, **record: str) -> None:
    _record_path(library).write_text(json.dumps(record, indent=2), "utf-8")


def _run(command: Sequence[str]) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise BuildError(f"cannot run {command[0]}: {error.strerror}") from None
    if done.returncode:
        output = done.stdout + done.stderr
        errors = (line.strip() for line in output.splitlines() if re.search("error|fatal", line))
        cause = next(errors, f"exit status {done.returncode}")
        raise BuildError(f"{command[0]} failed: {cause}\n{shlex.join(command)}\n{output}")
    return done.stdout


def main() -> int:
    try:
        failed = {name for name, result in build_all().items() if isinstance(result, BuildError)}
    except OSError as error:
        print(f"paddle_qb: cannot write to {HERE}: {error.strerror}", file=sys.stderr)
        return 1
    return int("cpu" in failed or ("cuda" in failed and find_nvcc() is not None))


if __name__ == "__main__":
    sys.exit(main())
