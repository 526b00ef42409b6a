"""A routed layer's place in the model, from its name."""

import re

_NUMBER = re.compile(r"(?:^|[.\s])(?:layers|blocks|h)\.(\d{1,6})(?:\.|$)")


def layer_number(name: str) -> int | None:
    """3 for `model.layers.3.mlp.gate`. None if the name does not tell.

    A multi-token prediction (MTP) module that counts its own layers from 0 does not.
    """
    match = _NUMBER.search(name)
    return int(match[1]) if match and "mtp" not in name[: match.start(1)].lower() else None
