"""What live placement refuses before it needs a second rank."""

import json

import pytest

import paddle_qb as qb
from examples.tiny_paddleformers import tiny_model
from paddle_qb.moving.slots_file import FILE_NAME, SavedTables
from tests.support.formers import make_trainer


@pytest.mark.slow
def test_a_job_without_expert_parallelism_is_refused_before_its_first_step(tmp_path):
    trainer = make_trainer(tiny_model(), tmp_path)
    qb.install(trainer, place=True)
    with pytest.raises(ValueError, match="the job has no expert parallelism"):
        trainer.train()
    assert trainer.state.global_step == 0


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"place": "yes"}, "place must be True or False"),
        ({"place_every": 10}, "place_every needs place=True"),
        ({"place": True, "place_every": 0.5}, "positive integer"),
        ({"spare": 1}, "spare needs place=True"),
        ({"place": True, "spare": -1}, "spare must be"),
    ],
)
def test_wrong_options_are_refused(options, cause):
    with pytest.raises(ValueError, match=cause):
        qb.QuantileBalancingCallback(**options)


SAVED = SavedTables(2, None, {"gate": [3, 1, 0, 2]}, {"gate": [[0], [-1]]})


def test_saved_tables_are_read_back(tmp_path):
    assert SavedTables.read(tmp_path) is None
    (tmp_path / FILE_NAME).write_text(SAVED.text())
    assert SavedTables.read(tmp_path) == SAVED


@pytest.mark.parametrize(
    "damage",
    [
        {"format": 2},
        {"ranks": 0},
        {"ranks": 3},
        {"slots": {"gate": [3, 1, 0, 0]}},
        {"slots": {"gate": [3, 1, 0, "2"]}},
        {"slots": [3, 1, 0, 2]},
        {"copies": {"gate": [[3], [-1]]}},  # Its owner is on that rank.
        {"copies": {"gate": [[0, 0], [-1, -1]]}},
        {"copies": {"gate": [[4], [-1]]}},
        {"copies": {"gate": [[0], []]}},
        {"copies": {"other": [[0], [-1]]}},
    ],
)
def test_damaged_tables_are_refused_with_the_way_out(tmp_path, damage):
    (tmp_path / FILE_NAME).write_text(json.dumps(json.loads(SAVED.text()) | damage))
    with pytest.raises(ValueError, match="Without that file"):
        SavedTables.read(tmp_path)
