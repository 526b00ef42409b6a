"""Builds the native kernels. All else about the package is in pyproject.toml."""

import runpy
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

KERNELS = Path("paddle_qb", "kernels")
toolchain = runpy.run_path(str(KERNELS / "toolchain.py"))


class BuildKernels(build_ext):
    """A missing compiler fails no install: plain ops then run, and a warning says why."""

    def run(self):
        toolchain["build_all"](KERNELS if self.inplace else self.build_lib / KERNELS)

    def get_outputs(self):
        if self.inplace:
            return list(self.get_output_mapping())
        return [str(path) for path in (self.build_lib / KERNELS).glob("libqb_*")]

    def get_output_mapping(self):
        built = KERNELS.glob("libqb_*") if self.inplace else []
        return {str(self.build_lib / path): str(path) for path in built}


class WheelForAnyPython(bdist_wheel):
    """ctypes loads the libraries, so they depend on the platform but not on the interpreter."""

    def get_tag(self):
        return "py3", "none", super().get_tag()[2]


class BinaryDistribution(Distribution):
    def has_ext_modules(self):
        return True


setup(
    distclass=BinaryDistribution,
    cmdclass={"build_ext": BuildKernels, "bdist_wheel": WheelForAnyPython},
)
