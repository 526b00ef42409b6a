"""Exports that load on first use, so that the commands that only read files need no Paddle."""

import importlib
from collections.abc import Callable, Mapping
from typing import Any

_HOW_TO_GET = {
    "paddle": "paddle_qb needs PaddlePaddle 3.x. For CPUs: pip install paddlepaddle. For GPUs, "
    "install paddlepaddle-gpu from Paddle's own index: https://www.paddlepaddle.org.cn/en/install",
    "huggingface_hub": "a model by name needs the `transformers` extra: pip install transformers",
    "plotly": "the report needs Plotly (the `report` extra): pip install plotly",
    "pyarrow": "Parquet traces need PyArrow (the `traces` extra): pip install pyarrow",
}


def how_to_get(error: ModuleNotFoundError) -> str | None:
    """What to tell a user who lacks one of our optional dependencies; None for other modules."""
    return _HOW_TO_GET.get((error.name or "").partition(".")[0])


def lazy_exports(package: str, homes: Mapping[str, str]) -> Callable[[str], Any]:
    """A module `__getattr__` that imports each name from `homes[name]`, relative to `package`."""

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        try:
            return getattr(importlib.import_module(homes[name], package), name)
        except ModuleNotFoundError as error:
            if advice := how_to_get(error):
                raise ModuleNotFoundError(advice, name=error.name) from None
            raise

    return find
