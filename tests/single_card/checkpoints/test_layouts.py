"""The table of layouts, and the tool that proves its rows."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

from paddle_qb.checkpoints.layouts import ANY, LAYOUTS
from paddle_qb.checkpoints.model_config import known_type
from tests.support.families import TINY, model_class

ROOT = Path(__file__).parents[3]


def test_no_part_has_another_role_for_an_unknown_model():
    differing = {
        name
        for layout in LAYOUTS.values()
        for name, role in layout.parts.items()
        if ANY.parts.get(name) is not role
    }
    assert differing == {"gate.bias"}


def test_the_docs_list_every_row():
    text = (ROOT / "docs" / "checkpoints.md").read_text()
    assert [row for row in LAYOUTS if f"`{row}`" not in text] == []


@pytest.mark.slow
@pytest.mark.parametrize("family", TINY)
def test_each_family_has_a_row_that_knows_its_default_groups(family):
    config = model_class(family).config_class()
    text = getattr(config, "text_config", config)
    groups = getattr(text, "n_group", None) or 1
    assert groups in (1, LAYOUTS[known_type(config.model_type)].groups[0])


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")
def test_the_tool_proves_rows_in_transformers():
    command = [sys.executable, ROOT / "tools" / "prove_layouts.py", "mixtral", "glm4_moe"]
    said = subprocess.run(command, capture_output=True, text=True, check=True, timeout=600).stdout
    assert "2 of 2 rows are proved" in said
