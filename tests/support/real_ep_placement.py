"""Observe a real EP job, place its experts, renumber its checkpoint and resume it."""

import numpy as np
import paddle.distributed as dist

from paddle_qb.checkpoints.numbering import Numbering
from paddle_qb.cli import main
from tests.support.ranks import from_every_rank

SAVED_AT, STEPS = 4, 6


def assert_a_placed_job_goes_on_with_a_lighter_busiest_rank(train, folder, variant, **changes):
    from paddleformers.trainer import IntervalStrategy

    options = {"observe": True, "log_every": 1}
    changes |= {"max_steps": STEPS, "learning_rate": 3e-3}
    saving = {"save_strategy": IntervalStrategy.STEPS, "save_steps": SAVED_AT}
    stock = train(variant, options | {"log_dir": folder / "run"}, **changes, **saving)
    dist.barrier()
    source, placement, placed = folder / f"checkpoint-{SAVED_AT}", folder / "p.json", folder / "new"
    commands = (
        ["place", folder / "run", "-o", placement],
        ["renumber", source, "--placement", placement, "--out", placed],
    )
    codes = [main([*map(str, each)]) for each in commands if dist.get_rank() == 0]
    assert codes in ([], [0, 0]), codes
    dist.barrier()
    assert Numbering.load(placed) and any((placed / "optimizer_state").glob("*.distcp"))

    resumed = train(variant, options, resume_from_checkpoint=str(placed), **changes)
    # The second loss comes after a step with the moments, so it shows any that stayed behind.
    np.testing.assert_allclose(resumed.losses, stock.losses[SAVED_AT:], rtol=2e-6)
    np.testing.assert_allclose([each.rank_peak for each in resumed.stats], resumed.rank_peak)
    peaks = from_every_rank((stock.rank_peak[SAVED_AT:].mean(), resumed.rank_peak.mean()))
    before, after = np.mean(peaks, axis=0)
    print(f"{variant}: the busiest rank fell from {before:.3f} to {after:.3f}")
    assert after < before - 0.02
