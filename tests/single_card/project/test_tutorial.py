"""The tutorial's settings are the example's, and its translation shows the same commands.

test_expert_parallel_example.py runs its jobs.
"""

import re

from paddle_qb.callbacks.settings import read_install_settings
from tests.support.launch import ROOT


def blocks(page):
    """(what follows the opening fence, the block's text)."""
    text = (ROOT / "docs" / page).read_text()
    return re.findall(r"^```(.+?)\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def test_the_translation_has_the_same_commands_and_output():
    assert blocks("tutorial_cn.md") == blocks("tutorial.md") != []


def test_the_settings_are_those_of_the_example():
    quoted = {
        kind.split('"')[1]: text for kind, text in blocks("tutorial.md") if kind.startswith("yaml")
    }
    assert len(quoted) == 5
    for file, text in quoted.items():
        assert text in (ROOT / file).read_text()
        assert file.endswith("job.yaml") or read_install_settings(ROOT / file)
