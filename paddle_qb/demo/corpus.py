"""A text as batches of byte tokens."""

import hashlib
from pathlib import Path

import numpy as np

from paddle_qb._reading import read_text
from paddle_qb.demo.config import Config

MAX_TEXT_BYTES = 64 * 2**20
_HELD_OUT_PART = 10
_MAX_HELD_OUT_TOKENS = 2**15


class Corpus:
    """Every tenth sequence is held out. A batch depends on the seed and the step alone."""

    def __init__(self, config: Config) -> None:
        encoded = _read(config.text).encode()
        self.digest = hashlib.sha256(encoded).hexdigest()
        self._config = config

        width = config.sequence_length + 1  # the last token is only a target
        if len(encoded) < _HELD_OUT_PART * width:
            raise ValueError(
                f"{config.text or 'the text'} has {len(encoded)} bytes, but sequence_length "
                f"{config.sequence_length} needs at least {_HELD_OUT_PART * width}"
            )
        alphabet = bytes(sorted(set(encoded)))
        self.vocabulary_size = len(alphabet)
        renumbered = encoded.translate(bytes.maketrans(alphabet, bytes(range(len(alphabet)))))
        tokens = np.frombuffer(renumbered, np.uint8)
        blocks = tokens[: len(tokens) - len(tokens) % (_HELD_OUT_PART * width)]
        blocks = blocks.reshape(-1, _HELD_OUT_PART * width)
        self._training = blocks[:, :-width]
        every = -(-len(blocks) * width // _MAX_HELD_OUT_TOKENS)
        self.held_out = blocks[::every, -width:].astype(np.int64)  # [sequences, length + 1]

    def batch(self, step: int) -> np.ndarray:
        """int64 [batch_size, sequence_length + 1], for all ranks together."""
        random = np.random.default_rng([self._config.seed, step])
        shape, width = (self._config.batch_size, 1), self._config.sequence_length + 1
        blocks = random.integers(len(self._training), size=shape)
        starts = random.integers(self._training.shape[1] - width + 1, size=shape)
        return self._training[blocks, starts + np.arange(width)].astype(np.int64)


def _read(path: str | None) -> str:
    if path is None:
        return _python_reference()
    text = read_text(Path(path), limit=MAX_TEXT_BYTES)
    if not text.strip():
        raise ValueError(f"{path} holds no text")
    return text


def _python_reference() -> str:
    """The text of `help()`, without repeated paragraphs, which would leak the held-out text."""
    try:
        from pydoc_data.topics import topics
    except ImportError:
        raise ValueError("this Python lacks its reference manual: pass --text FILE") from None
    paragraphs = (part for topic in topics.values() for part in topic.split("\n\n"))
    return "\n".join(dict.fromkeys(" ".join(paragraph.split()) for paragraph in paragraphs))
