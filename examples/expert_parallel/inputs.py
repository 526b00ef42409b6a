"""The job's text, tokenizer and model folder. Nothing is downloaded."""

import json
import shutil
from pathlib import Path

from tokenizers import ByteLevelBPETokenizer

from paddle_qb.demo.corpus import _python_reference

_MODEL_CONFIG = Path(__file__).with_name("config.json")
_SPECIAL_TOKENS = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
_HELD_OUT_PART = 10


def write_inputs(folder):
    """Python's reference manual, with every tenth paragraph held out. Returns the job's paths."""
    paragraphs = _python_reference().splitlines()
    held_out = paragraphs[::_HELD_OUT_PART]
    training = [text for number, text in enumerate(paragraphs) if number % _HELD_OUT_PART]
    return {
        "model_name_or_path": _write_model(folder / "model", training),
        "train_dataset_path": _write_text(folder / "train.jsonl", training),
        "eval_dataset_path": _write_text(folder / "held_out.jsonl", held_out),
    }


def _write_model(folder, training):
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copy(_MODEL_CONFIG, folder)
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(
        training,
        vocab_size=json.loads(_MODEL_CONFIG.read_text())["vocab_size"],
        special_tokens=list(_SPECIAL_TOKENS.values()),
        show_progress=False,
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast"} | _SPECIAL_TOKENS
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def _write_text(path, paragraphs):
    rows = ({"messages": [{"role": "assistant", "content": text}]} for text in paragraphs if text)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
