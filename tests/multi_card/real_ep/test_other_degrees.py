"""Live placement in jobs whose EP degree changes."""

import numpy as np
import pytest
from paddle.distributed import fleet

from tests.support import placed_jobs as jobs
from tests.support import real_ep

FLEX = jobs.in_format("flex_checkpoint")


@pytest.fixture
def start(monkeypatch):
    def start(**layout):
        monkeypatch.setattr(fleet.base.topology, "_HYBRID_PARALLEL_GROUP", None)
        monkeypatch.setattr(fleet.fleet, "_hcg", None, raising=False)
        return real_ep.start(layout)

    return start


def test_a_job_at_another_ep_degree_resumes_a_placed_one(start, shared_folder):
    build, two = jobs.formers_model("deepseek-deepep"), start(expert_model_parallel_size=2)
    with jobs.shuffling():
        placed = jobs.run(two, shared_folder, build, jobs.PLACED, **jobs.saving(3))
    four, checkpoint = start(expert_model_parallel_size=4), str(shared_folder / "checkpoint-3")
    for install in (None, jobs.PLACED):
        job = jobs.run(
            four, shared_folder, build, install, resume_from_checkpoint=checkpoint, **FLEX
        )
        np.testing.assert_allclose(job.losses, placed.losses[3:], rtol=2e-6)
