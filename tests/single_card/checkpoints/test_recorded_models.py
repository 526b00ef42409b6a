"""Models that `renumber` and `doctor` know from what their run recorded."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import paddle
import pytest

import paddle_qb as qb
from paddle_qb.checkpoints.numbering import Numbering
from paddle_qb.cli import main
from paddle_qb.placement.renumber import renumber
from paddle_qb.telemetry.model_record import read_stages, whole_model
from tests.support.checkpoints import restored, shuffled
from tests.support.own_models import Listed, losses, mixed, new_job, record_of_job


class Chooser(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.scores, self.even = paddle.nn.Linear(6, 8), qb.Balancer(8, 2)

    def forward(self, hidden):
        scores = paddle.nn.functional.sigmoid(self.scores(hidden))
        indices = self.even(scores)
        return scores.take_along_axis(indices, 1), indices


class Stacked(paddle.nn.Layer):
    """Nothing in it has a usual name."""

    def __init__(self):
        super().__init__()
        self.chooser, self.shared = Chooser(), paddle.nn.Linear(6, 6)
        self.w, self.b = self.create_parameter([8, 6, 6]), self.create_parameter([8, 6])

    def forward(self, hidden):
        outputs = paddle.einsum("th,ehw->tew", hidden, self.w) + self.b
        return mixed(outputs, *self.chooser(hidden)) + self.shared(hidden)


JOBS = {
    "listed": new_job,
    "in groups": partial(new_job, partial(Listed, num_groups=4, top_groups=2)),
    "stacked": partial(new_job, Stacked, hidden=6),
}


def observed(job, folder, *, in_one_file=False):
    """Trains, saves `folder/source`, and returns the run's record and the next steps' losses."""
    model, optimizer = JOBS[job]()
    losses(model, optimizer, range(4), qb.QuantileBalancingCallback(log_dir=folder / "run"))
    parts = {"model.pdparams": model.state_dict(), "adam.pdopt": optimizer.state_dict()}
    for name, part in ({"all.pdparams": parts} if in_one_file else parts).items():
        paddle.save(part, str(folder / "source" / name))
    return whole_model(read_stages(folder / "run").values()), losses(model, optimizer, range(4, 8))


@pytest.mark.parametrize("in_one_file", [False, True])
@pytest.mark.parametrize("job", JOBS)
def test_a_loop_of_ones_own_goes_on_with_the_same_losses(job, in_one_file, tmp_path):
    record, expected = observed(job, tmp_path, in_one_file=in_one_file)
    placement = shuffled(record.routers, num_groups=4 if job == "in groups" else 1, model=record)
    result = renumber(tmp_path / "source", tmp_path / "placed", placement)
    parts = {file.name: paddle.load(str(file)) for file in (tmp_path / "placed").glob("*.pd*")}
    parts = parts.get("all.pdparams", parts)
    model, optimizer = JOBS[job]()
    model.set_state_dict(parts["model.pdparams"])
    optimizer.set_state_dict(parts["adam.pdopt"])
    callback = qb.QuantileBalancingCallback(log_dir=tmp_path / "second run")
    callback.load_state(model, tmp_path / "placed")
    np.testing.assert_allclose(losses(model, optimizer, range(4, 8), callback), expected, rtol=1e-4)

    callback.save_state(model, tmp_path / "later")
    assert Numbering.load(tmp_path / "later") == result.numbering
    assert read_stages(tmp_path / "second run")[0].numbering == result.numbering.digest
    renumber(tmp_path / "placed", tmp_path / "back", Numbering())
    assert restored(tmp_path / "back") == restored(tmp_path / "source")


def test_a_placement_without_a_record_needs_the_run_and_keeps_its_groups(tmp_path, capsys):
    observed("in groups", tmp_path)
    file, run = tmp_path / "placement.json", ["--run", str(tmp_path / "run")]
    command = ["renumber", f"{tmp_path}/source", "--placement", str(file), "-o", f"{tmp_path}/out"]
    shuffled(1).save(file)
    assert main(command) == 2 and "--run RUN" in capsys.readouterr().err
    assert main([*command, *run]) == 2 and "splits the 4" in capsys.readouterr().err
    shuffled(1, num_groups=4).save(file)
    assert main([*command, *run]) == 0


def test_doctor_knows_a_balancer_in_any_model(tmp_path, capsys):
    observed("stacked", tmp_path)
    file = tmp_path / "source" / "model.pdparams"
    assert main(["doctor", str(file)]) == 0
    state = paddle.load(str(file))
    del state["moe.chooser.even.bias"]
    paddle.save(state, str(file))
    assert main(["doctor", str(file)]) == 1 and "bias is missing" in capsys.readouterr().out


class ExpertNorm(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.weight = self.create_parameter([8, 4])


def eight_layers():
    return paddle.nn.LayerList([paddle.nn.Linear(8, 1) for _ in range(8)])


@pytest.mark.parametrize(
    ("name", "layer"),
    [
        ("mixer", partial(paddle.nn.Linear, 8, 16)),
        ("attention", eight_layers),
        ("dense", eight_layers),
        ("after", ExpertNorm),
    ],
)
def test_a_part_whose_role_is_in_doubt_is_refused(name, layer, tmp_path):
    model, _ = new_job()
    model.moe.add_sublayer(name, layer())
    paddle.save(model.state_dict(), str(tmp_path / "source" / "model.pdparams"))
    with pytest.raises(ValueError, match=rf"moe\.{name}\..* is not part"):
        renumber(tmp_path / "source", tmp_path / "out", shuffled(1), model=record_of_job(model))


def test_a_value_for_each_expert_outside_their_layer_does_not_stay_behind(tmp_path):
    model = paddle.nn.Sequential(("outer", paddle.nn.Sequential(("moe", Listed()))))
    model.outer.scale = model.outer.create_parameter([8])
    paddle.save(model.state_dict(), str(tmp_path / "source" / "model.pdparams"))
    arguments = tmp_path / "source", tmp_path / "out", shuffled(1, model=record_of_job(model))
    with pytest.raises(ValueError, match=r"outer\.scale .* is not part"):
        renumber(*arguments)
    renumber(*arguments, by_expert=["scale"])
    found = paddle.load(str(tmp_path / "out" / "model.pdparams"))["outer.scale"]
    np.testing.assert_equal(found.numpy(), model.outer.scale.numpy()[shuffled(1).slots[0]])


class Settings(dict):
    __getattr__ = dict.__getitem__


@pytest.mark.parametrize("config", [Settings(), SimpleNamespace(model_type="qwen3_moe")], ids=str)
def test_neither_a_wrapper_nor_a_config_hides_a_model(config, tmp_path):
    model, _ = new_job()
    model.config, hidden = config, paddle.randn([64, 8])
    model.moe.experts = paddle.nn.Sequential(*model.moe.experts)
    record, before = record_of_job([paddle.nn.Sequential(("_layers", model))]), model(hidden)
    paddle.save(model.state_dict(), str(tmp_path / "source" / "model.pdparams"))
    assert renumber(
        tmp_path / "source", tmp_path / "out", shuffled(record.routers, model=record)
    ).moved
    model.set_state_dict(paddle.load(str(tmp_path / "out" / "model.pdparams")))
    np.testing.assert_allclose(model(hidden).numpy(), before.numpy(), atol=1e-5)


def test_blocks_that_share_their_experts_are_tied(tmp_path):
    model = paddle.nn.Sequential(Listed(), Listed(), Listed())
    model[2].experts = model[0].experts
    record, hidden = record_of_job(model), paddle.randn([64, 8])
    first, second, third = (router.tie for router in record.routers.values())
    assert first == third is not None and second is None
    paddle.save(model.state_dict(), str(tmp_path / "source" / "model.pdparams"))
    with pytest.raises(ValueError, match="share their weights"):
        renumber(tmp_path / "source", tmp_path / "out", shuffled(3, model=record))

    before, names = model(hidden).numpy(), [*record.routers][:2]
    renumber(tmp_path / "source", tmp_path / "out", shuffled(names, model=record))
    model.set_state_dict(paddle.load(str(tmp_path / "out" / "model.pdparams")))
    np.testing.assert_allclose(model(hidden).numpy(), before, atol=1e-5)
