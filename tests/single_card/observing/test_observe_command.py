import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from paddle_qb.checkpoints import loading
from paddle_qb.cli import main
from paddle_qb.observing import run as observing
from paddle_qb.observing import texts
from paddle_qb.observing.observed import Counted, CountedStats
from paddle_qb.placement.run_loads import read_loads
from paddle_qb.telemetry.model_record import ORIGINAL, RouterRecord
from tests.support.launch import launch

EXAMPLE = Path(__file__).parents[3] / "examples" / "from_yaml" / "model"
WORDS = [*json.loads((EXAMPLE / "tokenizer.json").read_text())["model"]["vocab"]][4:]
SIZES = ["--micro-batches", "12", "--tokens", "64", "--length", "32", "--ranks", "2"]


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_text(" ".join(np.random.default_rng(0).choice(WORDS[:9], 2000)))
    shutil.copytree(EXAMPLE, "model")

    def run(*arguments):
        code = main(list(arguments))
        return code, "".join(capsys.readouterr())

    return run


def expected_loads(choose, tokenizer):
    """`choose(ids)` gives each layer's chosen experts."""
    batches = observing._micro_batches(
        tokenizer, texts.pieces_of([Path("text.txt")], 32), (12, 2, 32)
    )
    loads = [[np.bincount(ids.ravel(), minlength=8) for ids in choose(each)] for each in batches]
    return np.swapaxes(loads, 0, 1)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["deepseek", "qwen3", "gpt-oss"])
def test_paddleformers_runs_its_own_families_and_the_log_has_the_models_choices(command, family):
    paddle = pytest.importorskip("paddle")
    from tests.support.families import tiny_model, watching_choices

    model = tiny_model(family)
    for weight in model.parameters():  # PaddleFormers saves some of them in 16 bits.
        weight.set_value(weight.astype("bfloat16").astype(weight.dtype))
    model.save_pretrained("model")
    before = sorted(Path("model").iterdir())
    code, text = command("observe", "model", "text.txt", "-o", "run", *SIZES)
    assert (code, "2 MoE layers in paddleformers, on 12 micro-batches" in text) == (0, True), text
    assert sorted(Path("model").iterdir()) == before

    def choose(ids):
        with watching_choices(family) as seen, paddle.no_grad():
            model(input_ids=paddle.to_tensor(ids))
        return seen

    from paddleformers.transformers import AutoTokenizer

    run = read_loads("run")
    expected = expected_loads(choose, AutoTokenizer.from_pretrained("model"))
    np.testing.assert_array_equal([layer.loads for layer in run.layers], expected)
    assert (run.model.source, run.model.numbering) == (str(Path("model").absolute()), ORIGINAL)
    assert run.layers[0].num_groups == (4 if family == "deepseek" else 1)


@pytest.mark.slow
def test_a_checkpoint_that_lacks_a_tensor_is_not_observed_with_a_made_up_one(command):
    pytest.importorskip("paddle")
    from safetensors import safe_open
    from safetensors.numpy import load_file, save_file

    from tests.support.families import tiny_model

    tiny_model("qwen3").save_pretrained("model")
    (file,) = Path("model").glob("*.safetensors")
    with safe_open(file, "numpy") as opened:
        metadata = opened.metadata()
    tensors = load_file(file)
    del tensors["model.layers.0.post_attention_layernorm.weight"]
    save_file(tensors, file, metadata)
    # In a process of its own, since a load that fails spoils Paddle's later ones.
    arguments = ["observe", "model", "text.txt", "-o", "run", "--library", "paddleformers", *SIZES]
    result = launch("-m", "paddle_qb", *arguments, ranks=1, cwd=Path.cwd(), check=False)
    assert (result.exits, Path("run").exists()) == ({0: 2}, False)
    assert "post_attention_layernorm" in result.logs[0]


def test_three_commands_place_a_model_of_transformers_and_it_is_then_as_even_as_forecast(command):
    torch = pytest.importorskip("torch")
    transformers = loading._transformers()
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 2, "vocab_size": 64}
    config = transformers.GraniteMoeConfig(**sizes, num_attention_heads=2, num_local_experts=8)
    model = transformers.GraniteMoeForCausalLM(config).eval()
    for layer in model.model.layers:  # Most tokens now choose the experts of rank 0.
        next(layer.block_sparse_moe.router.parameters()).data[4:] /= 100
    model.save_pretrained("model")
    code, text = command("observe", "model", "text.txt", "-o", "run", *SIZES)
    assert (code, "2 MoE layers in transformers" in text) == (0, True), text

    seen = []
    for layer in model.model.layers:
        layer.block_sparse_moe.router.register_forward_pre_hook(
            lambda router, inputs: seen.append(inputs[0] @ next(router.parameters()).T)
        )

    def choose(ids):
        seen.clear()
        model(torch.from_numpy(ids))
        return [logits.topk(2).indices.numpy() for logits in seen]

    expected = expected_loads(choose, transformers.AutoTokenizer.from_pretrained("model"))
    np.testing.assert_array_equal([layer.loads for layer in read_loads("run").layers], expected)

    _, forecast = command("place", "run", "-o", "placement.json")
    renumber = ["renumber", "model", "--placement", "placement.json", "--out", "placed", "--verify"]
    assert "Verified" in command(*renumber)[1]
    command("observe", "placed", "text.txt", "-o", "again", *SIZES)
    overall = [text.splitlines()[4].split() for text in (forecast, command("place", "again")[1])]
    assert overall[1][1] == overall[0][2] < overall[0][1]
    assert read_loads("again").model.numbering not in (None, ORIGINAL)


class ByToken:
    """A library whose model sends each token to the expert of its number, and to the next."""

    def __init__(self, folder, config, ranks, trust_code):
        self.ranks, self.steps, self.hash_layers = ranks, 0, []
        self.routers = {"layers.1.router": RouterRecord("layers.1.router")}
        self.tokenizer, self.bos_token_id = self, None

    def __call__(self, text, add_special_tokens):
        return {"input_ids": [WORDS.index(word) for word in text.split() if word in WORDS]}

    def step(self, ids):
        self.steps += 1
        if self.steps > 9:
            raise KeyboardInterrupt
        load = np.bincount(np.append(ids, ids + 1) % 8, minlength=8)
        return CountedStats({"layers.1.router": Counted(load, 2, None)}, self.ranks, 1, 1)


@pytest.fixture
def second_library(monkeypatch):
    def load(library, *arguments):
        if library.module == "in_paddleformers":
            raise AttributeError("it has no such class")
        return ByToken(*arguments)

    monkeypatch.setattr(observing, "_load", load)


@pytest.mark.usefixtures("second_library")
def test_the_next_library_is_tried_and_its_log_serves_place_and_the_report(command):
    code, text = command(
        "observe", "model", "text.txt", "-o", "run", *SIZES, "--micro-batches", "9"
    )
    assert (code, "paddleformers cannot run it: it has no such class" in text) == (0, True)
    (layer,) = read_loads("run").layers
    peak = layer.loads.reshape(9, 2, 4).sum(axis=2).max(axis=1).mean() / 64
    assert f"busiest of 2 EP ranks has {peak:.2f}x" in text
    assert command("place", "run")[0] == command("report", "run")[0] == 0


@pytest.mark.usefixtures("second_library")
def test_an_interrupted_run_keeps_what_it_counted_and_an_earlier_run_is_set_aside(command):
    command("observe", "model", "text.txt", "-o", "run", *SIZES, "--micro-batches", "6")
    assert command("observe", "model", "text.txt", "-o", "run", *SIZES)[0] == 130
    assert len(read_loads("run").layers[0].loads) == 9
    (earlier,) = Path("run").glob("**/*/balance-0.jsonl")
    assert len(read_loads(earlier.parent).layers[0].loads) == 6


@pytest.mark.usefixtures("second_library")
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("model text.txt --tokens 1000", "fills 2 micro-batches of 1,000 tokens"),
        ("model absent.txt", "absent.txt: No such file"),
        ("absent /dev/null", "there is no text in /dev/null"),
        ("model text.txt --length 0", "--length must be at least 2"),
        ("absent text.txt", "neither a folder with a config.json"),
        (". text.txt", "is this a mixture-of-experts model"),
        ("model text.txt --library paddleformers", "paddleformers cannot run it"),
        ("model text.txt -o text.txt", "is a file"),
    ],
)
def test_mistakes_are_named_and_nothing_is_written(command, arguments, cause):
    Path("config.json").write_text('{"model_type": "llama"}')
    code, text = command("observe", "-o", "run", *arguments.split())
    assert (code, cause in text, Path("run").exists()) == (2, True, False), text


def test_without_pytorch_it_says_how_to_get_it(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    _, text = command("observe", "model", "text.txt", "-o", "run", "--library", "transformers")
    assert "pip install torch transformers" in text


def test_texts_are_mixed_in_whole_words_and_nothing_is_used_twice(tmp_path):
    for name, first in (("a.txt", 1000), ("b.txt", 2000)):
        (tmp_path / name).write_text(" ".join(map(str, range(first, first + 500))))
    pieces = texts.pieces_of(sorted(tmp_path.iterdir()), 8)
    batches = texts.micro_batches(pieces, lambda x: list(map(int, x.split())), [7], (99, 10, 9))
    assert (batches.shape, set(batches[..., 0].flat)) == ((12, 10, 9), {7})
    assert len({*batches[..., 1:].flat} & {*range(1000, 2500)}) == 12 * 10 * 8
    assert all({*(each[:, 1:] // 1000).flat} == {1, 2} for each in batches)


@pytest.mark.parametrize("name", ["data.jsonl", "data.json"])
def test_a_data_set_in_json_gives_its_strings_and_not_its_syntax(tmp_path, name):
    turns = [{"role": "user", "content": "你好"}, {"role": "assistant", "content": "a\nb"}]
    records = [{"id": "x1", "messages": turns}, {"src": "one", "tgt": "two", "score": 1}]
    lines = "\n".join(map(json.dumps, records))
    (tmp_path / name).write_text(lines if name.endswith("l") else json.dumps(records, indent=1))
    assert sorted(texts.pieces_of([tmp_path / name], 512)) == ["one\ntwo\n", "你好\na\nb\n"]
