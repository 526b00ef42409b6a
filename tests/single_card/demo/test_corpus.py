import numpy as np
import pytest

from paddle_qb.demo.config import Config
from paddle_qb.demo.corpus import MAX_TEXT_BYTES, Corpus


def corpus_of(tmp_path, content, **settings):
    (tmp_path / "text").write_bytes(content)
    return Corpus(Config(text=str(tmp_path / "text"), sequence_length=4, **settings))


def test_batches_are_runs_of_the_text_and_cover_all_but_what_is_held_out(tmp_path):
    corpus = corpus_of(tmp_path, bytes(range(20, 120)), batch_size=2000)
    batch = corpus.batch(1)
    assert corpus.vocabulary_size == 100
    assert corpus.held_out.tolist() == [[45, 46, 47, 48, 49], [95, 96, 97, 98, 99]]
    assert (np.diff(batch) == 1).all()
    assert set(batch.ravel()) == set(range(100)) - set(corpus.held_out.ravel())


def test_a_batch_depends_on_the_seed_and_the_step_alone():
    first, again, other = (Corpus(Config(seed=seed)) for seed in (0, 0, 1))
    again.batch(1)
    assert np.array_equal(first.batch(2), again.batch(2))
    assert not np.array_equal(first.batch(2), first.batch(3))
    assert not np.array_equal(first.batch(2), other.batch(2))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_a_text_saved_on_windows_is_the_same_text(tmp_path, encoding):
    text = "Überall, 到处\n" * 9
    windows = text.replace("\n", "\r\n").encode(encoding)
    assert corpus_of(tmp_path, windows).digest == corpus_of(tmp_path, text.encode()).digest


def test_a_text_over_the_limit_is_refused(tmp_path):
    with (tmp_path / "text").open("wb") as file:
        file.truncate(MAX_TEXT_BYTES + 1)
    with pytest.raises(ValueError, match="larger than the limit"):
        Corpus(Config(text=str(tmp_path / "text")))
