"""The folder of a model that is given by its name on the Hugging Face hub."""

import re
from pathlib import Path

from paddle_qb.checkpoints.loading import cause_of
from paddle_qb.checkpoints.numbering import CONFIG_NAME

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
# Weights in other formats would double the download, and a renumbered copy could not keep them.
_WANTED = ["*.json", "*.safetensors", "*.model", "*.txt", "*.tiktoken", "*.jinja", "*.py"]


def folder_of(model: str) -> Path:
    folder = Path(model)
    if not folder.exists() and _HUB_NAME.fullmatch(model):
        folder = _downloaded(model)
    if not (folder / CONFIG_NAME).is_file():
        raise ValueError(
            f"{model} is neither a folder with a {CONFIG_NAME} nor a name like organisation/model"
        )
    return folder.absolute()


def _downloaded(name: str) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=_WANTED, ignore_patterns="*/*"))
    except Exception as error:  # Its errors differ between releases and HTTP libraries.
        message = f"{name} is not a folder, and cannot be downloaded: {cause_of(error)}"
        raise ValueError(message) from None
