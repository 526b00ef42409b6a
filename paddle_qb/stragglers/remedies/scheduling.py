"""Makes Paddle's `PipelineParallel` run its passes in a planned order."""

import functools
from collections.abc import Sequence
from typing import Any

import paddle.distributed as dist
from paddle.distributed.fleet.meta_parallel import PipelineParallel

from paddle_qb._compat import PipelineEngine
from paddle_qb.parallel.objects import from_every_rank, from_rank_0
from paddle_qb.stragglers.pipeline import Kind
from paddle_qb.stragglers.plan.reshape import plan_schedule
from paddle_qb.stragglers.plan.schedule import Schedule, StageTimes
from paddle_qb.stragglers.remedies.transfers import Overlapped, open_channels


def reshape_schedule(
    pipeline: PipelineParallel,
    *,
    forward: Sequence[float],
    backward: Sequence[float],
    link_delays: Sequence[float],
    max_in_flight: int | Sequence[int],
    overlap: bool | None = None,
) -> Schedule:
    """Plans a schedule that absorbs slow links, which `train_batch` follows from now on.

    Every rank calls it, between two steps. All ranks use rank 0's figures.

    Args:
        pipeline: what `fleet.distributed_model` made of a `PipelineLayer`.
        forward: for each stage, the seconds of one micro-batch's forward pass.
        backward: the same for its backward pass.
        link_delays: for each pair of neighbouring stages, the seconds of one transfer.
        max_in_flight: how many micro-batches' activations a stage has room for; one number,
            or one for each stage. 1F1B needs as many as there are stages.
        overlap: whether to move the transfers off the compute stream. By default only on gloo:
            on a GPU, a stage that waits for the whole device, as DeepEP does, would wait for
            ever for the receives that are posted ahead.
    """
    engine = _engine(pipeline)
    count = pipeline.accumulate_steps
    figures = (list(forward), list(backward), list(link_delays), max_in_flight, overlap)
    forward, backward, link_delays, max_in_flight, overlap = from_rank_0(figures)
    if len(forward) != pipeline.num_stages:
        raise ValueError(f"forward has {len(forward)} times for {pipeline.num_stages} stages")
    if overlap is None:
        overlap = dist.get_backend() == "GLOO"
    times = StageTimes(forward, backward, link_delays)
    mine = plan_schedule(times, count, max_in_flight=max_in_flight, overlap=overlap)
    # Machines may round differently, and ranks that disagreed on the order would hang.
    schedule = next(one for one in from_every_rank(mine) if one.micro_batches == count)
    if overlap:
        open_channels(engine.hybrid_group)
    pipeline.forward_backward_pipeline = functools.partial(_run_step, engine, schedule)
    return schedule


def _engine(pipeline: Any) -> PipelineEngine:
    own_loop = getattr(type(pipeline), "forward_backward_pipeline", None)
    if own_loop is not PipelineParallel.forward_backward_pipeline:
        raise ValueError(
            "pipeline must be a PipelineParallel without interleaving, as fleet.distributed_model "
            f"returns it, not a {type(pipeline).__name__}"
        )
    engine = PipelineEngine(pipeline)
    if engine.is_on("dynamic_shape"):
        raise ValueError("a schedule cannot be reshaped with pp_configs.enable_dynamic_shape on")
    return engine


def _run_step(
    engine: PipelineEngine,
    schedule: Schedule,
    data: Any,
    scaler: Any = None,
    static_scheduler: bool = False,
    **options: Any,
) -> Any:
    """Replaces `forward_backward_pipeline`."""
    if (count := engine.pipeline.accumulate_steps) != schedule.micro_batches:
        raise ValueError(
            f"the schedule is for {schedule.micro_batches} micro-batches, and there are now "
            f"{count}: call reshape_schedule again"
        )
    if static_scheduler:
        word = schedule.passes[engine.pipeline.stage_id].lower()
        return "".join(f"{c}{word[:i].count(c)};" for i, c in enumerate(word))
    return engine.step_with(functools.partial(_follow, engine, schedule), data, scaler, **options)


def _follow(engine: PipelineEngine, schedule: Schedule, micro_batches: Any) -> None:
    links = Overlapped(engine, schedule) if schedule.overlap else engine
    begun = dict.fromkeys(Kind, 0)  # Each kind of op takes the micro-batches in order.
    # By micro-batch. The first stage receives no inputs, and the last no gradients.
    inputs: dict[int, Any] = {}
    outputs: dict[int, Any] = {}
    gradients: dict[int, Any] = {}
    to_send: dict[int, Any] = {}
    for kind in schedule.orders[engine.pipeline.stage_id]:
        i = begun[kind]
        begun[kind] += 1
        match kind:
            case Kind.FORWARD_RECV:
                inputs[i] = links.recv_forward()
            case Kind.FORWARD:
                outputs[i] = engine.forward(inputs.get(i), micro_batches, i)
            case Kind.FORWARD_SEND:
                links.send_forward(outputs[i])
                engine.release_output(outputs[i])
            case Kind.BACKWARD_RECV:
                gradients[i] = links.recv_backward()
            case Kind.BACKWARD:
                to_send[i] = engine.backward(
                    inputs.pop(i, None), outputs.pop(i), gradients.pop(i, None), step_id=i
                )
            case Kind.BACKWARD_SEND:
                links.send_backward(to_send.pop(i))
    if isinstance(links, Overlapped):
        links.finish()
