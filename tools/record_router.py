"""Record a trained router's logits, for `tools/bench_balance.py --logits`.

    python tools/record_router.py TEXT [TEXT ...] -o FILE.npz [--layers 0 5 11] [--documents 8]

It is for Granite alone. For any model's loads, as `place` needs them, use `paddle-qb observe`.
Each UTF-8 text is one domain. Needs PyTorch and transformers, and downloads the model by name.
FILE holds `logits` float16 [layers, documents, tokens, experts], `layers` and `domain` [documents].
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm
from transformers import AutoModel, AutoTokenizer

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
DOCUMENT_TOKENS = 2048
SEQUENCE_TOKENS = 512


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("texts", type=Path, nargs="+", metavar="TEXT")
    parser.add_argument("-o", "--out", type=Path, required=True)
    parser.add_argument("--layers", type=int, nargs="+", default=[0, 1, 5])
    parser.add_argument("--documents", type=int, default=8, help="from each text")
    arguments = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    try:
        documents = [cut(tokenizer, path, arguments.documents) for path in arguments.texts]
        logits = record(torch.cat(documents), sorted(set(arguments.layers)))
    except (OSError, ValueError) as error:
        parser.error(str(error))
    domain = np.arange(len(documents)).repeat(arguments.documents)
    np.savez(arguments.out, logits=logits, layers=sorted(set(arguments.layers)), domain=domain)


def cut(tokenizer: AutoTokenizer, path: Path, count: int) -> torch.Tensor:
    """[count, DOCUMENT_TOKENS]: documents spread evenly over a text."""
    tokens = torch.tensor(tokenizer(path.read_text(encoding="utf-8-sig")).input_ids)
    stride = len(tokens) // count
    if stride < DOCUMENT_TOKENS:
        raise ValueError(f"{path} has {len(tokens)} tokens, but needs {count * DOCUMENT_TOKENS}")
    return tokens[: count * stride].reshape(count, stride)[:, :DOCUMENT_TOKENS]


@torch.inference_mode()
def record(documents: torch.Tensor, layers: list[int]) -> np.ndarray:
    model = AutoModel.from_pretrained(MODEL, dtype=torch.float32).eval()
    if layers[0] < 0 or layers[-1] >= len(model.layers):
        raise ValueError(f"--layers must be from 0 to {len(model.layers) - 1}")
    del model.layers[layers[-1] + 1 :]

    recorded: dict[int, list[torch.Tensor]] = {layer: [] for layer in layers}
    for layer, parts in recorded.items():
        # What the router returns differs between releases of transformers; its input does not.
        def keep(router: torch.nn.Module, inputs: tuple, parts: list = parts) -> None:
            (weight,) = router.parameters()
            parts.append((inputs[0].flatten(0, -2) @ weight.T).half())

        model.layers[layer].block_sparse_moe.router.register_forward_pre_hook(keep)
    for document in tqdm(documents, unit="document", disable=None):
        model(document.reshape(-1, SEQUENCE_TOKENS), use_cache=False)
    return np.stack([torch.stack(parts).numpy() for parts in recorded.values()])


if __name__ == "__main__":
    main()
