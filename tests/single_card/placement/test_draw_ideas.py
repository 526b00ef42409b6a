"""The pictures of docs/ideas.md show what the product computes."""

import numpy as np

from tools import draw_ideas

POPULARITY = np.linspace(0, 1, 32) ** 4


def test_a_bias_of_the_quantile_gives_an_expert_its_fair_share(tmp_path):
    scores = (np.random.default_rng(0).random([1024, 32]) + POPULARITY / 2).astype(np.float32)
    low, high = np.sort(draw_ideas.distances_from_flipping(scores)[:, 31])[255:257]
    biased = scores + np.eye(32)[31] * (low + high) / 2
    assert (np.argsort(-biased)[:, : draw_ideas.TOP_K] == 31).sum() == 256

    draw_ideas.save(draw_ideas.draw_bias(*np.split(scores, 2)), tmp_path / "bias.png")
    assert 0 < (tmp_path / "bias.png").stat().st_size < 100_000


def test_each_panel_of_the_moves_has_all_tokens_and_a_lower_peak():
    loads = np.random.default_rng(0).multinomial(
        4096, (POPULARITY + 0.02) / (POPULARITY + 0.02).sum(), 16
    )
    panels = draw_ideas.draw_moves(loads[:12], loads[12:]).axes
    assert [sum(bar.get_height() for bar in axes.patches) for axes in panels] == [4096] * 3
    peaks = [max(bar.get_y() + bar.get_height() for bar in axes.patches) for axes in panels]
    assert peaks[0] > peaks[1] > peaks[2]
