"""Real builds and installs of a copy of the project. They fetch setuptools, as pip always does."""

import os
import shlex
import shutil
import subprocess
import sys
import zipfile

import pytest

from paddle_qb.kernels import toolchain
from paddle_qb.kernels.abi import Library
from tests.support import builds, cases
from tests.support.library_calls import route_case
from tests.support.reference import assert_same

pytestmark = pytest.mark.slow

NOT_SOURCES = shutil.ignore_patterns("__pycache__", "libqb_*")
ROUTE_ONE_TOKEN = """
import paddle, paddle_qb as qb
paddle.set_device("cpu")
print(qb.__file__, qb.Balancer(4, 2)(paddle.to_tensor([[0.1, 0.4, 0.2, 0.3]])).tolist())
"""


@pytest.fixture
def project(request, tmp_path):
    root, copy = request.config.rootpath, tmp_path / "a project"
    shutil.copytree(root / "paddle_qb", copy / "paddle_qb", ignore=NOT_SOURCES)
    for name in ("setup.py", "pyproject.toml", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(root / name, copy)
    return copy


def python(*arguments, cwd, **settings):
    """The CUDA tests compile that library, so here there is no nvcc."""
    cxx = shlex.join([sys.executable, builds.__file__, *toolchain.find_cxx()])
    ours = {"CXX": cxx, "CUDACXX": "no-such-nvcc", "PADDLE_QB_KERNEL": ""}
    environment = os.environ | ours | settings
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def files_under(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file()}


def test_an_sdist_builds_a_wheel_for_any_python_with_every_file(project, tmp_path):
    sources = files_under(project / "paddle_qb")
    python("-m", "build", cwd=project)
    (wheel,) = project.glob("dist/*.whl")
    assert "-py3-none-" in wheel.name and not wheel.name.endswith("-any.whl")
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    package = tmp_path / "site" / "paddle_qb"
    assert sources - files_under(package) == set()

    case = next(cases.sweep())
    library = Library(toolchain.library_path("cpu", package / "kernels"))
    assert_same(route_case(library, case), case.expected())
    assert toolchain.build_record("cuda", package / "kernels") == {"error": "no nvcc was found"}


def test_an_install_without_a_compiler_runs_and_its_advice_works(project, tmp_path):
    install = "install", "--no-deps", "--ignore-installed", "--prefix", tmp_path / "prefix"
    python("-m", "pip", *install, "--editable", ".", cwd=project, CXX="no-such-compiler")
    before = python("-c", ROUTE_ONE_TOKEN, cwd=project)
    assert before.stdout == f"{project / 'paddle_qb' / '__init__.py'} [[1, 3]]\n"
    assert before.stderr.count("CPU kernel was not built (no C++ compiler was found)") == 1

    advice = before.stderr.split("run `")[1].split("`")[0]
    python(*advice.split()[1:], cwd=project)
    after = python("-c", ROUTE_ONE_TOKEN, cwd=project, PADDLE_QB_KERNEL="native")
    assert after.stdout == before.stdout
