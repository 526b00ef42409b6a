"""The messages that docs/troubleshooting.md quotes are those that the code gives."""

import ast
import re

from tests.support.launch import ROOT

_TABLE_OF_MESSAGES = re.compile(r"^\| Message \|.*\n\|[-|]+\n((?:\|.*\n)+)", re.MULTILINE)


def quoted_messages():
    tables = _TABLE_OF_MESSAGES.findall((ROOT / "docs" / "troubleshooting.md").read_text())
    cells = [row.split("|")[1] for table in tables for row in table.splitlines()]
    return [message for cell in cells for message in re.findall("`([^`]+)`", cell)]


def strings(node):
    """Every string but docstrings. The fields of an f-string become `{}`."""
    if isinstance(node, ast.JoinedStr):
        yield "".join(x.value if isinstance(x, ast.Constant) else "{}" for x in node.values)
    elif isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield node.value
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
        for child in ast.iter_child_nodes(node):
            yield from strings(child)


def test_every_quoted_message_is_in_the_source():
    files = (ROOT / "paddle_qb").rglob("*.py")
    source = "\n".join(text for file in files for text in strings(ast.parse(file.read_text())))

    def is_given(message):
        return re.search(".*".join(map(re.escape, message.split(" ... "))), source)

    messages = quoted_messages()
    assert len(messages) > 100 and not is_given("a message that ... no module gives")
    assert [message for message in messages if not is_given(message)] == []
