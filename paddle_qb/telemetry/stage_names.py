"""A unique name for each layer of a pipeline, whose stages may use the same layer numbers."""

from collections.abc import Iterable, Mapping

_PREFIX = "stage "


def names_across_stages(stages: Mapping[int, Iterable[str]]) -> dict[tuple[int, str], str]:
    """For each stage and each of its layers' names, a name that no other layer has.

    If two stages share a name, each counts its own layers, so no name shows a layer's place in the
    model. All names then begin with their stage, as in `"stage 1: layers.0.mlp"`.
    """
    layers = dict.fromkeys((stage, name) for stage, names in stages.items() for name in names)
    are_local = len({name for _, name in layers}) < len(layers)
    return {(stage, name): with_stage(stage, name) if are_local else name for stage, name in layers}


def with_stage(stage: int, name: str) -> str:
    return f"{_PREFIX}{stage}: {name}"


def has_stage(name: str) -> bool:
    return name.startswith(_PREFIX)
