"""The docs' code runs, their excerpts are true, and their links lead somewhere."""

import re
import textwrap

import pytest

from tests.support.launch import ROOT, launch

READMES, DOCS = sorted(ROOT.glob("README*.md")), sorted(ROOT.glob("docs/*.md"))
PAGES = [*READMES, *DOCS]
BLOCK = re.compile(r'^( *)```python(?: title="([^"]+)")?\n(.*?)^\1```', re.MULTILINE | re.DOTALL)


def blocks(page):
    """(title, code). A title names the tested file that the block quotes."""
    return [(title, textwrap.dedent(code)) for _, title, code in BLOCK.findall(page.read_text())]


def program(page):
    return "\n".join(code for title, code in blocks(page) if not title)


def for_each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pytest.mark.slow
@for_each([page for page in PAGES if program(page)])
def test_its_code_runs(page, tmp_path):
    (tmp_path / "page.py").write_text(program(page))
    launch("page.py", ranks=1, cwd=tmp_path)


@for_each([page for page in PAGES if any(title for title, _ in blocks(page))])
def test_its_excerpts_are_in_their_files(page):
    def unindented(text):
        return "\n".join(line.strip() for line in text.strip().splitlines())

    for title, code in blocks(page):
        assert not title or unindented(code) in unindented((ROOT / title).read_text())


@for_each(PAGES)
def test_its_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.+)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in DOCS if f"(docs/{page.name})" not in readme] == []
