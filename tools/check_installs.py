"""Install the last commit in each way that users do, and run `doctor` and `train` in each.

Every row gets a new environment outside the checkout and downloads Paddle, so this takes minutes.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
NO_NVCC = {"CUDACXX": "no-such-nvcc"}
NO_COMPILER = NO_NVCC | {"CXX": "no-such-compiler"}


class Row(NamedTuple):
    name: str
    source: str  # "wheel", "sdist" or "git"
    python: str  # "oldest" or "newest"
    pins: tuple[str, ...]
    variables: dict[str, str]
    kernel: str = "native"


ROWS = [
    Row("wheel", "wheel", "oldest", ("paddlepaddle==3.0.0", "numpy==1.26.*"), {}),
    Row("the same wheel", "wheel", "oldest", ("paddlepaddle==3.1.*", "numpy>=2"), {}),
    Row("the same wheel", "wheel", "newest", ("paddlepaddle==3.2.*",), {}),
    Row("the same wheel", "wheel", "newest", (), {}),
    Row("git URL, no nvcc", "git", "newest", (), NO_NVCC),
    Row("sdist", "sdist", "oldest", ("numpy==1.26.*",), {}),
    Row("sdist, no compiler", "sdist", "newest", (), NO_COMPILER, kernel="plain ops"),
]


def run(*command: str | Path, cwd: Path, **variables: str) -> str:
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(
        command, cwd=cwd, env=environment | variables, capture_output=True, text=True, timeout=1800
    )
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")
    return done.stdout + done.stderr


def build(scratch: Path) -> dict[str, str]:
    """The URL of each kind of source."""
    clone = scratch / "clone"
    run("git", "clone", "--quiet", ROOT, clone, cwd=scratch)
    run(sys.executable, "-m", "build", "--outdir", scratch, cwd=clone)
    (wheel,), (sdist,) = scratch.glob("*.whl"), scratch.glob("*.tar.gz")
    return {"wheel": wheel.as_uri(), "sdist": sdist.as_uri(), "git": f"git+{clone.as_uri()}"}


def check(row: Row, url: str, python: str) -> str:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        run(python, "-m", "venv", "env", cwd=folder)
        programs = folder / "env" / "bin"
        # Without pip's cache, which would hand back a wheel that another row built.
        install = programs / "pip", "install", "--no-cache-dir", "--no-compile"
        run(*install, f"paddle-qb[cpu] @ {url}", *row.pins, cwd=folder, **row.variables)
        doctor = run(programs / "paddle-qb", "doctor", cwd=folder)
        training = run(programs / "paddle-qb", "train", "--steps", "5", "--out", "run", cwd=folder)
    warnings = training.count("Using plain ops")
    if f"kernel: {row.kernel}" not in doctor or warnings != (row.kernel != "native"):
        sys.exit(f"{row.name}: expected {row.kernel}, but got:\n{doctor}{training}")
    versions = [
        re.findall(rf"\b{name} ([\d.]+)", doctor)[0] for name in ("Python", "Paddle", "NumPy")
    ]
    cuda = "built" if "built by nvcc" in doctor else "not built"
    return f"| {' | '.join([row.name, *versions, row.kernel, cuda])} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--oldest", default="python3.10", help="the oldest Python that we claim")
    parser.add_argument("--newest", default=sys.executable, help="the newest Python to try")
    pythons = vars(parser.parse_args())
    with tempfile.TemporaryDirectory() as scratch:
        urls = build(Path(scratch))
        print(
            "| From | Python | Paddle | NumPy | Routes with | CUDA library |\n" + "|---" * 6 + "|"
        )
        for row in ROWS:
            print(check(row, urls[row.source], pythons[row.python]), flush=True)


if __name__ == "__main__":
    main()
