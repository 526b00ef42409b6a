"""A stored model, ready to run on one machine, in `transformers` or in PaddleFormers."""

import importlib.metadata
import importlib.util
import logging
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from paddle_qb.checkpoints import folders

_KINDS_OF_PARALLELISM = ("tensor_model", "pipeline_model", "expert_model", "context")


class Loaded(NamedTuple):
    model: Any  # in eval() mode
    missing: list[str]  # the model's tensors that the checkpoint lacks
    unused: list[str]  # the checkpoint's tensors that the model lacks

    def for_routing(self) -> Any:
        """The model. Raises if the checkpoint lacks a tensor that may affect the routing."""
        if needed := [name for name in self.missing if "lm_head" not in name]:
            raise ValueError(f"the checkpoint lacks {min(needed)}")
        return self.model


def installed_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def is_for_hub(folder: Path) -> bool:
    """False for a state dict as Paddle saves it, which only PaddleFormers can load."""
    return not any(each.has_hub_layout is False for each in folders.weights_of(folder))


def cause_of(error: Exception) -> str:
    """The first line of a library's error, since the whole text may be pages long."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:300]


def in_transformers(folder: Path, config_file: Path, *, trust_code: bool, exact: bool) -> Loaded:
    """`exact` asks for float32 on the CPU. Otherwise it takes what is quickest and fits."""
    import torch

    transformers, trust = _transformers(), {"trust_remote_code": trust_code}
    config = transformers.AutoConfig.from_pretrained(config_file, **trust)
    auto = transformers.AutoModelForCausalLM
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        auto = transformers.AutoModelForImageTextToText
    on_gpu = not exact and torch.cuda.is_available()
    # Most CPUs are much faster in float32, but it takes twice the memory of 16-bit weights.
    stored = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    is_wide = exact or (not on_gpu and 3 * stored < installed_memory())
    options: dict[str, Any] = {"dtype": torch.float32 if is_wide else "auto"}
    if on_gpu and importlib.util.find_spec("accelerate"):
        options["device_map"] = "auto"
    model, report = auto.from_pretrained(
        folder, config=config, output_loading_info=True, **options, **trust
    )
    if on_gpu and "device_map" not in options:
        model = model.cuda()
    return Loaded(model.eval(), list(report["missing_keys"]), list(report["unexpected_keys"]))


def in_paddleformers(folder: Path, config_file: Path, *, exact: bool) -> Loaded:
    """`exact` asks for float32."""
    import paddle

    with _only_errors_logged():
        transformers = _paddleformers()
        config = transformers.AutoConfig.from_pretrained(str(config_file))
        alone = {f"{kind}_parallel_size": 1 for kind in _KINDS_OF_PARALLELISM}
        config.update(alone | {"sequence_parallel": False, "use_cache": False})
        on_cpu = paddle.get_device() == "cpu"  # The CPU has no bfloat16 and no fused operators.
        options = {"dtype": "float32"} if exact or on_cpu else {}
        config.update(options | ({"fuse_rms_norm": False} if on_cpu else {}))
        build = _class_for(config, transformers)
        if is_for_hub(folder):
            # PaddleFormers writes into the folder that it loads, which may be the hub's cache.
            with tempfile.TemporaryDirectory() as links:
                for file in [*folder.glob("*.safetensors"), *folder.glob("*.json")]:
                    Path(links, file.name).symlink_to(file.absolute())
                loaded = Loaded(build.from_pretrained(links, config=config, **options), [], [])
        else:
            loaded = _with_state_dict(build(config), folder)
    loaded.model.eval()
    return loaded


def tokenizer_in_transformers(folder: Path, *, trust_code: bool) -> Any:
    return _transformers().AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_code)


def tokenizer_in_paddleformers(folder: Path, *, trust_code: bool) -> Any:
    with _only_errors_logged():
        tokenizers = _paddleformers().AutoTokenizer
        return tokenizers.from_pretrained(str(folder), trust_remote_code=trust_code)


def _transformers() -> Any:
    """PaddleFormers installs a module `torchcodec` of its own, on which `transformers` fails."""
    try:
        importlib.metadata.version("torchcodec")
    except importlib.metadata.PackageNotFoundError:
        sys.modules.setdefault("torchcodec", None)  # type: ignore[arg-type]
    return importlib.import_module("transformers")


def _paddleformers() -> Any:
    """`paddleformers.transformers`, also on a machine without PaddleFleet."""
    if importlib.util.find_spec("torch"):
        # Import torch first. Otherwise PaddleFormers hides it, and `transformers` fails later.
        importlib.import_module("torch")
    _do_without_paddlefleet()
    return importlib.import_module("paddleformers.transformers")


def _class_for(config: Any, transformers: Any) -> Any:
    name = type(config).__name__.removesuffix("Config") + "ForCausalLM"
    name = next(iter(config.architectures or ()), name).removesuffix("Deprecated")
    # A family's older class runs without PaddleFleet and without a launch.
    for each in (f"{name}Deprecated", name):
        if build := getattr(transformers, each, None):
            return build
    raise ValueError(f"it has no class {name}")


def _with_state_dict(model: Any, folder: Path) -> Loaded:
    wanted, stored = model.state_dict(), {each.name: each for each in folders.weights_of(folder)}
    for name in wanted.keys() & stored:
        values = stored[name].read().astype(wanted[name].numpy().dtype)
        wanted[name].set_value(values.reshape(wanted[name].shape))
    return Loaded(model, [*wanted.keys() - stored], [*stored.keys() - wanted])


@contextmanager
def _only_errors_logged() -> Iterator[None]:
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


def _do_without_paddlefleet() -> None:
    """Stub out PaddleFleet if it is missing, as it is not on PyPI.

    PaddleFormers imports it even for the classes that never use it.
    """
    if "paddlefleet_ops" in sys.modules or importlib.util.find_spec("paddlefleet_ops"):
        return
    absent: dict[str, dict[str, Any]] = {
        "paddlefleet_ops": {"is_deep_ep_available": lambda: False},
        "paddleformers.transformers.gpt_provider": {
            "GPTModelProvider": type("GPTModelProvider", (), {"transform_rules": {}})
        },
    }
    for name, contents in absent.items():
        vars(sys.modules.setdefault(name, ModuleType(name))).update(contents)
