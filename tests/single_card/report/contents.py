"""A report's verdict and cards in forms that are easy to assert on."""

import base64
import json
import zlib

import numpy as np

from paddle_qb.report.reading import read_run
from paddle_qb.report.statements import plain
from paddle_qb.report.stragglers import stragglers
from paddle_qb.report.verdict import verdict


def said(folder, asked_degree=None):
    """A line for the headline, each number, each detail, and last the next step.

    They are `level: label = value (note)`, and `level: sentence | code | item | ...`.
    """
    run = read_run(folder, "run", asked_degree)
    told = verdict(run, stragglers(run).topic)
    headline, *rest = (
        f"{each.level}: {' | '.join(map(plain, filter(None, [each.text, each.code, *each.items])))}"
        for each in filter(None, [told.headline, *told.details, told.next_step])
    )
    numbers = (f"{x.level}: {x.label} = {x.value} ({x.note})" for x in told.numbers)
    return [headline, *numbers, *rest]


def line(words, part):
    """The one line that holds `part`."""
    (found,) = (each for each in words if part in each)
    return found


def as_of_release_0_2(folder):
    """Drops the fields that later releases added, so that the log has only its log steps."""
    added = ("each_step", "rank_peaks", "last_moved", "last_still", "idle_since", "watched_from")
    for path in folder.glob("balance-*.jsonl"):
        records = list(map(json.loads, path.read_text().splitlines()))
        for record in (each for each in records if each["kind"] == "balance"):
            for name in added:
                del record[name]
        path.write_text("".join(f"{json.dumps(record)}\n" for record in records))
    return folder


def cells_of(card):
    """A map's values as [rows, columns]."""
    codes = np.array([ord(each) for each in card["codes"]]) - card["first_code"]
    return np.array(card["values"], float)[codes].reshape(card["rows"]["count"], -1)


def unpacked(text):
    return json.loads(zlib.decompress(base64.b64decode(text)))
