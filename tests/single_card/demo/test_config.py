import dataclasses

import pytest

from paddle_qb.demo.config import Config, read_config, write_config


def read(tmp_path, text, encoding="utf-8"):
    (tmp_path / "run.yaml").write_bytes(text.encode(encoding))
    return read_config(tmp_path / "run.yaml")


def test_a_written_config_reads_back(tmp_path):
    config = Config(text=str(tmp_path / "naïve: #1.txt"), learning_rate=1e-5, jitter=True)
    write_config(tmp_path / "run.yaml", config)
    assert read_config(tmp_path / "run.yaml") == dataclasses.asdict(config)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_numbers_are_read_as_people_type_them(tmp_path, encoding):
    text = "# mine\r\nlearning_rate: 3e-4\r\nsteps: 1e3\r\nseed: '7'\r\nsign_rate: 0\r\n"
    settings = read(tmp_path, text, encoding)
    assert settings == {"learning_rate": 0.0003, "steps": 1000, "seed": 7, "sign_rate": 0}
    assert [type(value) for value in settings.values()] == [float, int, int, float]


def test_the_text_is_found_beside_the_config(tmp_path):
    assert read(tmp_path, "text: book.txt") == {"text": str(tmp_path / "book.txt")}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("num_expert: 8", "unknown key 'num_expert'; did you mean num_experts?"),
        ("zzz: 8", "unknown key 'zzz'; the keys are text, steps"),
        ("steps: 0", "steps must be an integer from 1 to"),
        ("steps: 2.5", "steps must be an integer"),
        ("steps: yes", "steps must be an integer"),
        ("steps:", "steps must be an integer"),
        (f"steps: {'9' * 400}", "steps must be an integer"),
        ("learning_rate: .nan", "learning_rate must be a number from 0 to 1"),
        ("learning_rate: 0,01", "not '0,01'"),
        ("balance: [k3]", "balance must be one of margin, k3, sign, none"),
        ("jitter: 1", "jitter must be true or false"),
        ("text: 3", "text must be a file's path"),
        ("format: 2\nnew_key: 1", "reads format 1, not 2"),
    ],
)
def test_a_bad_setting_is_refused_with_its_file_and_name(tmp_path, text, message):
    with pytest.raises(ValueError, match=r"run\.yaml") as refusal:
        read(tmp_path, text)
    assert message in str(refusal.value)
