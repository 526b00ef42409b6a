import io
import zipfile

import numpy as np
import pytest

from paddle_qb.demo import checkpoint as stored
from paddle_qb.demo.checkpoint import Checkpoint, DamagedCheckpoint
from paddle_qb.demo.config import Config

ARRAYS = {"model/weight": np.arange(6, dtype=np.float32).reshape(2, 3), "loads": np.array([2**40])}
CHECKPOINT = Checkpoint(3, Config(seed=5), "digest", 1.25, ARRAYS)


@pytest.fixture
def path(tmp_path):
    stored.write_checkpoint(tmp_path / "step-000003.npz", CHECKPOINT)
    return tmp_path / "step-000003.npz"


def test_it_reads_back_and_numpy_opens_it(path):
    np.testing.assert_equal(vars(stored.read_checkpoint(path)), vars(CHECKPOINT))
    with np.load(path) as archive:
        assert archive["model/weight"].tolist() == [[0, 1, 2], [3, 4, 5]]


def test_a_cut_is_noticed(path):
    whole = path.read_bytes()
    for length in range(0, len(whole), 13):
        path.write_bytes(whole[:length])
        with pytest.raises(DamagedCheckpoint, match=r"step-000003\.npz is cut short or damaged"):
            stored.read_checkpoint(path)


@pytest.mark.slow
def test_a_changed_byte_is_noticed_or_harmless(path):
    whole = path.read_bytes()
    for place in range(len(whole)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x41]) + whole[place + 1 :])
        try:
            read = stored.read_checkpoint(path)
        except DamagedCheckpoint:
            continue
        np.testing.assert_equal(vars(read), vars(CHECKPOINT))


def test_pickled_arrays_are_not_loaded(path):
    pickled = io.BytesIO()
    np.save(pickled, np.array([{}], object))
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("extra.npy", pickled.getvalue())
    with pytest.raises(DamagedCheckpoint, match="allow_pickle"):
        stored.read_checkpoint(path)


def test_nothing_is_unpacked_beyond_the_size_of_the_file(path):
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("zeros.npy", bytes(2**20))
    with pytest.raises(DamagedCheckpoint, match="claims more bytes"):
        stored.read_checkpoint(path)


def test_a_newer_format_is_refused_and_not_taken_for_damage(path, monkeypatch):
    with monkeypatch.context() as later_release:
        later_release.setattr(stored, "FORMAT", 2)
        stored.write_checkpoint(path, CHECKPOINT)
    with pytest.raises(ValueError, match="has format 2") as refusal:
        stored.read_checkpoint(path)
    assert not isinstance(refusal.value, DamagedCheckpoint)
