import paddle.distributed as dist


def test_the_shared_folder_is_the_same_on_every_rank(shared_folder):
    (shared_folder / str(dist.get_rank())).touch()
    dist.barrier()
    assert sorted(file.name for file in shared_folder.iterdir()) == ["0", "1"]
