from pathlib import Path

import pytest

from tests.support.launch import launch


@pytest.mark.slow
def test_a_callback_reshapes_the_schedule_of_paddleformers_trainer(tmp_path):
    """The script itself checks that the weights equal those of a run under 1F1B."""
    script = Path(__file__).with_name("reshape_in_trainer.py")
    run = launch(script, tmp_path, ranks=2, cwd=tmp_path, timeout=600, gloo_patches=True)
    assert "order f0;f1;f2;f3;b0" in run.logs[0]
