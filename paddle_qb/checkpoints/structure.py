"""What is known of a checkpoint's model: from its config, and from what a run of it recorded."""

from dataclasses import dataclass, replace

from paddle_qb.checkpoints.layouts import ANY, LAYOUTS, Layout
from paddle_qb.checkpoints.model_config import ModelConfig, known_type
from paddle_qb.checkpoints.roles import Role
from paddle_qb.telemetry.model_record import ModelRecord, RouterRecord


@dataclass(frozen=True)
class Structure:
    """`by_expert` names further parts of a block that, the user says, have one entry per expert."""

    config: ModelConfig
    record: ModelRecord | None = None
    by_expert: tuple[str, ...] = ()

    @property
    def model_type(self) -> str:
        return self.config.model_type or (self.record.model_type if self.record else "")

    @property
    def row(self) -> Layout | None:
        return LAYOUTS.get(known_type(self.model_type) or "")

    @property
    def layout(self) -> Layout:
        return (self.row or ANY).with_parts(Role.AS_TOLD, *self.by_expert)

    @property
    def recorded_blocks(self) -> dict[str, Layout]:
        """The layout of each block that the run described, by the block's name."""
        return {
            router.block: _layout_of(router).with_parts(Role.AS_TOLD, *self.by_expert)
            for router in (self.record.routers.values() if self.record else ())
            if router.parts
        }

    @property
    def why_unknown(self) -> str | None:
        """Why the model is unknown, worded to follow the checkpoint's name. None if it is known."""
        if self.row or self.recorded_blocks:
            return None
        if self.record and self.record.routers and not self.model_type:
            return "is of a model whose run found no layer with one router, its gate and experts"
        if self.model_type:
            return f"has the model_type {self.model_type!r:.80}, whose layout is not known"
        return "has no model_type in its config" if self.config else "has no config.json"

    @property
    def has_bias(self) -> bool:
        """Whether every gate needs a routing bias."""
        recorded = self.recorded_blocks.values()
        return all(each.has_bias for each in recorded) if recorded else self.config.has_bias

    @property
    def group_counts(self) -> set[int]:
        """Each number of expert groups that the config or the run gives."""
        routers = self.record.routers.values() if self.record else ()
        return {self.config.num_groups, *(router.num_groups for router in routers)} - {1}

    @property
    def empty_layers(self) -> int:
        return self.config.empty_layers or (self.record.empty_layers if self.record else 0)

    def as_record(self) -> ModelRecord:
        """The record to store in a numbering.

        It is published with the model, so it names no folder.
        """
        record = self.record or ModelRecord({})
        return replace(
            record,
            model_type=self.model_type,
            source="",
            numbering=None,
            empty_layers=self.empty_layers,
        )


def _layout_of(router: RouterRecord) -> Layout:
    try:
        parts = {name: Role(role) for name, role in router.parts.items()}
    except ValueError as error:
        raise ValueError(f"the record of {router.stored_as} is damaged: {error}") from None
    return Layout(parts, has_bias=Role.BIAS in parts.values(), memory_axis=router.gate_axis)
