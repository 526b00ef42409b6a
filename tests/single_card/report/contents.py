"""A report's verdict and cards in forms that are easy to assert on."""

import base64
import json
import zlib
from dataclasses import replace

import numpy as np

from paddle_qb.report.reading import read_run
from paddle_qb.report.statements import plain
from paddle_qb.report.stragglers import stragglers
from paddle_qb.report.verdict import verdict


def said(folder, asked_degree=None):
    """`level: sentence | code | item | ...` for each statement, in the page's order."""
    run = replace(read_run(folder, "run"), asked_degree=asked_degree)
    _, headline, details, next_step = verdict(run, stragglers(run).statements)
    return [
        f"{each.level}: {' | '.join(map(plain, filter(None, [each.text, each.code, *each.items])))}"
        for each in filter(None, [*headline, *details, next_step])
    ]


def cells_of(card):
    """A map's values as [rows, columns]."""
    codes = np.array([ord(each) for each in card["codes"]]) - card["first_code"]
    return np.array(card["values"], float)[codes].reshape(card["rows"]["count"], -1)


def unpacked(text):
    return json.loads(zlib.decompress(base64.b64decode(text)))
