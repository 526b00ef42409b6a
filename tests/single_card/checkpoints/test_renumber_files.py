"""How `paddle-qb renumber` copies a checkpoint's files."""

import shlex
import stat
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

from paddle_qb.checkpoints.numbering import FILE_NAME
from paddle_qb.checkpoints.tensors import StoredTensor
from paddle_qb.placement.renumber import renumber
from tests.support.checkpoints import (
    EXPERTS,
    HIDDEN,
    ONE_LAYER,
    block,
    configured,
    contents,
    saved,
    values,
)


@pytest.mark.parametrize("other", ["pytorch_model.bin", "checkpoint-5/model.safetensors"])
def test_weights_that_would_keep_the_old_numbers_must_be_left_out(other, tmp_path):
    source = saved(tmp_path / "source", block())
    for name in (other, "notes/README.md", ".git/objects.bin", "._model.safetensors"):
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text("anything")
    with pytest.raises(ValueError, match=f"--leave-out {other.partition('/')[0]}$"):
        renumber(source, tmp_path / "placed", ONE_LAYER)
    renumber(source, tmp_path / "placed", ONE_LAYER, leave_out=["*.bin", "checkpoint-*"])
    copied = {"model.safetensors", "._model.safetensors", "notes/README.md", FILE_NAME}
    copied.add("config.json")
    assert set(contents(tmp_path / "placed")) == copied


def test_a_files_name_stays_text_in_the_hint(tmp_path):
    source = saved(tmp_path / "source", block())
    (source / "a[1]'; echo b.bin").write_text("anything")
    with pytest.raises(ValueError) as caught:
        renumber(source, tmp_path / "placed", ONE_LAYER)
    patterns = shlex.split(str(caught.value).partition("--leave-out")[2])
    assert (
        len(patterns) == 1
        and renumber(source, tmp_path / "placed", ONE_LAYER, leave_out=patterns).moved
    )


def modes(folder):
    paths = (folder, *folder.rglob("*"))
    return {str(path.relative_to(folder)): stat.S_IMODE(path.stat().st_mode) for path in paths}


def test_a_private_checkpoint_stays_private(tmp_path):
    source = saved(tmp_path / "source", block())
    (source / "notes").mkdir(0o750)
    (source / "notes" / "README.md").touch(0o440)
    for path, mode in {".": 0o700, "model.safetensors": 0o600, "config.json": 0o600}.items():
        (source / path).chmod(mode)
    renumber(source, tmp_path / "placed", ONE_LAYER)
    assert modes(tmp_path / "placed") == modes(source) | {FILE_NAME: 0o600}


def test_an_empty_folder_is_filled_and_not_replaced(tmp_path):
    """A mount point cannot be replaced, and a new disk is not quite empty."""
    source, out = saved(tmp_path / "source", block()), tmp_path / "disk"
    (out / "lost+found").mkdir(parents=True)
    source.chmod(0o700)
    before = out.stat().st_ino
    renumber(source, out, ONE_LAYER)
    assert out.stat().st_ino == before
    found = modes(out)
    assert set(found) == {".", "lost+found", "config.json", "model.safetensors", FILE_NAME}
    assert not found["config.json"] & 0o077


def test_nothing_that_exists_is_written_to(tmp_path):
    blobs, source = saved(tmp_path / "blobs", block()), configured(tmp_path / "snapshot")
    (source / "model.safetensors").symlink_to(blobs / "model.safetensors")  # as in a hub's cache
    before = contents(blobs)
    for out, cause in [(source, "exists"), (blobs, "exists"), (source / "placed", "is inside")]:
        with pytest.raises(ValueError, match=cause):
            renumber(source, out, ONE_LAYER)
    renumber(source, tmp_path / "new" / "placed", ONE_LAYER)
    assert contents(blobs) == before != contents(tmp_path / "new" / "placed")


@pytest.mark.parametrize("exists", [False, True])
def test_an_interrupted_copy_leaves_nothing(exists, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    source = saved(tmp_path / "source", block())
    if exists:
        (tmp_path / "placed").mkdir()
    before = set(tmp_path.rglob("*"))
    monkeypatch.setattr(StoredTensor, "read", interrupt)
    with pytest.raises(KeyboardInterrupt):
        renumber(source, tmp_path / "placed", ONE_LAYER)
    assert set(tmp_path.rglob("*")) == before


def test_a_command_that_is_terminated_leaves_nothing(tmp_path):
    source = saved(tmp_path / "source", block())
    ONE_LAYER.save(source / "placement.json")
    code = """if True:
        import signal, sys
        from paddle_qb.checkpoints.tensors import StoredTensor
        from paddle_qb.cli import main
        StoredTensor.read = lambda *_: signal.raise_signal(signal.SIGTERM)
        sys.exit(main(sys.argv[1:]))
    """
    arguments = [source, "--placement", source / "placement.json", "--out", tmp_path / "placed"]
    ended = subprocess.run([sys.executable, "-c", code, "renumber", *arguments], timeout=120)
    assert (ended.returncode, list(tmp_path.iterdir())) == (130, [source])


def test_a_stack_of_experts_is_never_held_whole(tmp_path):
    stack = np.zeros((EXPERTS, 1024, 8192), "u1")
    source = saved(
        tmp_path / "source", {"experts.down_proj": stack, "gate.weight": values(8, HIDDEN)}
    )
    tracemalloc.start()
    renumber(source, tmp_path / "placed", ONE_LAYER)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < stack.nbytes / 2
