"""Draws the pictures of docs/ideas.md, and prints the figures that the page quotes.

    python tools/draw_ideas.py FOLDER [--out docs/pictures]

FOLDER holds `granite-loads.npz`, with `loads [layers, documents, experts]`, and
`granite-logits.npz`, with `logits [layers, documents, tokens, experts]`. The picture of context
parallelism comes from a launch of four ranks on this machine.
"""

import argparse
import io
import json
import sys
from pathlib import Path

import numpy as np
import paddle
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

import paddle_qb as qb  # noqa: E402
from paddle_qb.doctor.launch import read_layout, start  # noqa: E402
from paddle_qb.kernels.split_network import EMPTY, Network  # noqa: E402
from paddle_qb.kernels.split_rule import shares  # noqa: E402
from paddle_qb.parallel.groups import axis_group  # noqa: E402
from paddle_qb.placement import fit  # noqa: E402
from paddle_qb.placement.copies import choose_copies  # noqa: E402
from tests.support.launch import launch  # noqa: E402

RANKS, TOP_K = 8, 8
BLUE, ORANGE, GREEN, GREY, RED = "#56a0d3", "#f0a030", "#4dbb93", "#e3e3e3", "#b3261e"
CP_LAYOUT, CP_RANKS, CP_TOKENS = "sharding=4,cp=2,ep=4", 4, 256


def draw_waiting(loads: np.ndarray) -> Figure:
    """`loads [2, experts]` are two micro-batches, which run one after the other."""
    figure, (axes,) = _figure(1, height=3.3)
    begin, by_rank = 0, loads.reshape(len(loads), RANKS, -1).sum(axis=2)
    for number, work in enumerate(by_rank, 1):
        colours = np.where(work == work.max(), ORANGE, BLUE)
        axes.barh(range(RANKS), work.max(), left=begin, color=GREY)
        axes.barh(range(RANKS), work, left=begin, color=colours)
        for rank, tokens in enumerate(work):
            axes.text(begin, rank, f" {tokens:,}", va="center")
        axes.text(begin, -0.7, f" micro-batch {number}")
        axes.axvline(begin + work.mean(), color=RED, linestyle="--")
        axes.text(begin + work.mean(), -0.7, f" mean: {work.mean():,.0f}", color=RED)
        begin += work.max()
        axes.axvline(begin, color="black", linewidth=1)
    even = by_rank.mean(axis=1).sum()
    axes.set(ylim=(RANKS - 0.4, -1.3), yticks=range(RANKS), ylabel="EP rank")
    axes.set_xlabel("time, counted in tokens (orange: the busiest rank; grey: waiting)")
    print(f"waiting: peaks {by_rank.max(axis=1)}, even {even:.0f}, {begin / even:.2f}x")
    return figure


def draw_bias(scores: np.ndarray, next_scores: np.ndarray) -> Figure:
    """Two steps of a real `Balancer`, on `[tokens, experts]` each."""
    balancer, callback = qb.Balancer(scores.shape[1], TOP_K), qb.QuantileBalancingCallback()
    balancer(paddle.to_tensor(scores))
    first = callback.step(balancer)
    before, bias = first.load[0], first.bias[0]
    balancer(paddle.to_tensor(next_scores))
    after = callback.step(balancer).load[0]

    expert, fair = before.argmax(), round(before.mean())
    distances = distances_from_flipping(scores)[:, expert]
    quantile = np.sort(distances)[fair]
    print(f"bias: expert {expert} has {before[expert]} of {len(scores)} tokens; fair is {fair}")
    print(f"  quantile {quantile:.4f}, bias {bias[expert]:.4f}, then {after[expert]} tokens")
    print(f"  MaxVio {before.max() / fair - 1:.2f}, then {after.max() / fair - 1:.2f}")

    figure, (left, right) = _figure(2, height=3.5)
    parts = np.split(np.sort(distances), [fair, before[expert]])
    names = ("keep it: the fair share", "give it up", "did not choose it")
    labels = [f"{len(part):,} {name}" for part, name in zip(parts, names, strict=True)]
    edges = np.arange(-42, 9) * abs(quantile) / 15
    left.hist(parts, edges, stacked=True, color=[BLUE, ORANGE, "silver"], label=labels)
    left.axvline(quantile, color=RED, linestyle="--", label=f"quantile: {quantile:.3f}")
    left.set(title=f"The histogram of expert {expert}", ylabel="tokens")
    left.set(xlabel="distance from flipping", ylim=(0, left.get_ylim()[1] * 1.5))
    left.legend(loc="upper left", framealpha=1)
    experts = np.arange(len(before))
    right.bar(experts - 0.2, before, 0.4, color="silver", label="first step, no bias")
    right.bar(experts + 0.2, after, 0.4, color=BLUE, label="next step, with the bias")
    right.axhline(fair, color=RED, linestyle="--", label="fair share")
    right.set(title="The load of every expert", xlabel="expert", ylim=(0, before.max() * 1.4))
    right.legend(loc="upper left")
    return figure


def distances_from_flipping(scores: np.ndarray) -> np.ndarray:
    """What must be added to a score to change the token's choice. It is negative if chosen."""
    ordered = -np.sort(-scores, axis=1)
    last_chosen, first_left_out = ordered[:, [TOP_K - 1]], ordered[:, [TOP_K]]
    return np.where(scores >= last_chosen, first_left_out, last_chosen) - scores


def draw_moves(earlier: np.ndarray, later: np.ndarray) -> Figure:
    """Fit on `earlier [micro-batches, experts]`, and draw the first of `later`."""
    numbered = np.arange(earlier.shape[1]).reshape(RANKS, -1)
    moved = fit(earlier[None], RANKS, progress=False).slots[0].reshape(RANKS, -1)
    tables = {
        "Without placement": numbered,
        "With moves": moved,
        "With moves and copies": np.hstack([moved, choose_copies(earlier, moved, spare=1)]),
    }
    figure, panels = _figure(3, height=3.9, sharey=True)
    mean = later[0].sum() / RANKS
    for axes, (title, table) in zip(panels, tables.items(), strict=True):
        rows = np.array([rows_of_slots(table, loads) for loads in later])
        peaks = rows.sum(axis=2).max(axis=1) / mean
        print(f"{title}: {peaks[0]:.2f}x; {peaks.mean():.2f}x over {len(later)} micro-batches")
        copied = table[:, numbered.shape[1] :]
        below = np.zeros(RANKS)
        for experts, sizes in zip(table.T, rows[0].T, strict=True):
            colours = np.where(np.isin(experts, copied), GREEN, BLUE)
            colours[experts == later[0].argmax()] = ORANGE
            bars = axes.bar(range(RANKS), sizes, 0.9, below, color=colours, edgecolor="white")
            labels = np.where(sizes > mean / 14, experts.astype(str), "")
            axes.bar_label(bars, labels, label_type="center", fontsize=8)
            below = below + sizes
        axes.axhline(mean, color=RED, linestyle="--")
        axes.set(title=f"{title}: {peaks[0]:.2f}x", xlabel="EP rank", xticks=range(RANKS))
    panels[0].set(ylabel="tokens", ylim=(0, later[0].reshape(RANKS, -1).sum(axis=1).max() * 1.05))
    return figure


def rows_of_slots(table: np.ndarray, loads: np.ndarray) -> np.ndarray:
    """The tokens in each slot of `table [ranks, slots]`, by the split that a job uses."""
    rows = np.where(table == EMPTY, 0, loads[table])
    network = Network(table, len(loads))
    by_sender = (loads + np.arange(RANKS)[:, None]) // RANKS  # Every rank sends an equal part.
    rows.flat[list(network.holders)] = shares(network, by_sender)
    return rows


def count_as_a_rank() -> None:
    start(read_layout(CP_LAYOUT))
    balancer, cp = qb.Balancer(8, 2), axis_group("cp")
    balancer(paddle.rand([CP_TOKENS, 8]))
    stats = qb.QuantileBalancingCallback().step(balancer)
    again = paddle.to_tensor(int(stats.tokens[0]))
    paddle.distributed.all_reduce(again, group=cp)
    counts = {"own": stats.local_tokens[0], "summed": stats.tokens[0], "again": again}
    print("\ncounts:", json.dumps({name: int(x) for name, x in counts.items()} | {"cp": cp.ranks}))


def count_on_ranks() -> list[dict]:
    logs = launch(__file__, ".", "--as-rank", ranks=CP_RANKS, gloo_patches=True).logs
    return [json.loads(log.split("\ncounts:")[1].splitlines()[0]) for log in logs]


def draw_context_parallel(ranks: list[dict]) -> Figure:
    figure, (axes,) = _figure(1, height=3.1)
    rows = [
        ("own", "Each rank counts\nits own tokens", BLUE),
        ("summed", "Summed over sharding:\neach token counts once", GREEN),
        ("again", "Summed over CP as well:\neach token counts twice", ORANGE),
    ]
    for row, (key, _, colour) in enumerate(rows):
        bars = axes.bar(range(len(ranks)), 0.7, 0.9, row - 0.35, color=colour)
        axes.bar_label(bars, [f"{rank[key]:,}" for rank in ranks], label_type="center", size=12)
    groups = sorted({tuple(rank["cp"]) for rank in ranks})
    for number, group in enumerate(groups):
        axes.bar(np.mean(group), 0.4, len(group) - 0.1, -1.25, color=GREY)
        axes.text(np.mean(group), -1, f"CP group {number}: one sequence", ha="center")
        for rank in group:
            axes.text(rank, -0.5, f"rank {rank}", ha="center")
    axes.set_yticks(range(len(rows)), [text for _, text, _ in rows])
    axes.set(xticks=[], ylim=(2.5, -1.3), frame_on=False, title="One sharding group")
    axes.tick_params(length=0)
    print(f"context parallelism: {ranks}")
    return figure


def _figure(panels: int, height: float, sharey: bool = False) -> tuple[Figure, list[Axes]]:
    figure = Figure((9, height), layout="constrained")
    row = list(figure.subplots(1, panels, sharey=sharey, squeeze=False)[0])
    for axes in row:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, row


def save(figure: Figure, path: Path) -> None:
    """With a palette, the file has a third of the size."""
    figure.savefig(drawn := io.BytesIO(), dpi=110)
    Image.open(drawn).convert("RGB").quantize(128, Image.Quantize.MAXCOVERAGE).save(path)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--out", type=Path, default=ROOT / "docs" / "pictures")
    parser.add_argument("--as-rank", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_rank:
        count_as_a_rank()
        return

    random = np.random.default_rng(0)
    loads = random.permutation(np.load(options.folder / "granite-loads.npz")["loads"][5])
    logits = np.load(options.folder / "granite-logits.npz")["logits"][-1]  # also layer 5
    tokens = random.permutation(logits.reshape(-1, logits.shape[-1]))[: 2 * 8192]
    scores = paddle.nn.functional.softmax(paddle.to_tensor(tokens.astype(np.float32))).numpy()
    options.out.mkdir(parents=True, exist_ok=True)
    save(draw_waiting(loads[:2]), options.out / "waiting.png")
    save(draw_bias(*np.split(scores, 2)), options.out / "bias.png")
    save(draw_moves(loads[:64], loads[64:]), options.out / "moves.png")
    save(draw_context_parallel(count_on_ranks()), options.out / "context_parallel.png")


if __name__ == "__main__":
    main()
