"""A store whose server outlives Paddle's destructors crashes the process when a peer leaves."""

from pathlib import Path

import pytest

from tests.support.launch import launch


@pytest.mark.slow
def test_no_thread_or_socket_is_left_at_exit_even_if_nothing_was_closed(tmp_path):
    run = launch(Path(__file__).with_name("use_and_exit.py"), tmp_path, ranks=2, timeout=120)
    if run.backend != "gloo":
        pytest.skip("CUDA and NCCL keep threads of their own")
    assert [log.splitlines()[-1] for log in run.logs] == ["left: 1 thread, 0 sockets"] * 2
