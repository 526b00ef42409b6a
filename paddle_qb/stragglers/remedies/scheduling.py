"""Has Paddle's `PipelineParallel` run its passes in a planned order."""

import functools
from collections import deque
from collections.abc import Sequence
from typing import Any

from paddle.distributed.fleet.meta_parallel import PipelineParallel
from paddle.distributed.fleet.meta_parallel.pp_utils import utils as engine_utils

from paddle_qb.parallel.objects import from_every_rank
from paddle_qb.stragglers.pipeline import Kind
from paddle_qb.stragglers.plan.reshape import plan_schedule
from paddle_qb.stragglers.plan.schedule import Schedule, StageTimes
from paddle_qb.stragglers.remedies.transfers import Blocking, Overlapped, open_lanes

# Stages may pass dicts only in those releases of Paddle that have these two.
_unpack = getattr(engine_utils, "tuple_to_dict_helper", lambda tensors: (tensors, False))
_pack = getattr(engine_utils, "dict_to_tuple_helper", lambda tensors: tensors)


def reshape_schedule(
    pipeline: PipelineParallel,
    *,
    forward: Sequence[float],
    backward: Sequence[float],
    link_delays: Sequence[float],
    max_in_flight: int | Sequence[int],
    overlap: bool = True,
) -> Schedule:
    """Plans a schedule that absorbs slow links, which `train_batch` follows from now on.

    Every rank calls it, between two steps. Rank 0's figures hold for all.

    Args:
        pipeline: what `fleet.distributed_model` made of a `PipelineLayer`.
        forward: for each stage, the seconds of one micro-batch's forward pass.
        backward: the same for its backward pass.
        link_delays: for each pair of neighbouring stages, the seconds of one transfer.
        max_in_flight: how many micro-batches' activations a stage has room for; one number,
            or one for each stage. 1F1B needs as many as there are stages.
        overlap: whether to move the transfers off the compute stream.
    """
    _check(pipeline)
    count = pipeline.accumulate_steps
    figures = (list(forward), list(backward), list(link_delays), max_in_flight, overlap)
    forward, backward, link_delays, max_in_flight, overlap = from_every_rank(figures)[0]
    if len(forward) != pipeline.num_stages:
        raise ValueError(f"forward has {len(forward)} times for {pipeline.num_stages} stages")
    times = StageTimes(forward, backward, link_delays)
    mine = plan_schedule(times, count, max_in_flight=max_in_flight, overlap=overlap)
    # Machines may round differently, and ranks that disagreed on the order would hang.
    schedule = next(one for one in from_every_rank(mine) if one.micro_batches == count)
    if overlap:
        open_lanes(pipeline._hcg)
    pipeline.forward_backward_pipeline = functools.partial(_run_step, pipeline, schedule)
    return schedule


def _check(pipeline: Any) -> None:
    own_loop = getattr(type(pipeline), "forward_backward_pipeline", None)
    if own_loop is not PipelineParallel.forward_backward_pipeline:
        raise ValueError(
            "pipeline must be a PipelineParallel without interleaving, as fleet.distributed_model "
            f"returns it, not a {type(pipeline).__name__}"
        )
    if getattr(pipeline, "_dynamic_shape", False):
        raise ValueError("a schedule cannot be reshaped with pp_configs.enable_dynamic_shape on")


def _run_step(
    engine: Any,
    schedule: Schedule,
    data: Any,
    scaler: Any = None,
    static_scheduler: bool = False,
    **options: Any,
) -> Any:
    """The engine's own step, with our order in the place of its 1F1B loop.

    The engine sizes that loop and then wraps its data. Told of no micro-batches, it skips the
    loop; ours run as it wraps. All else stays its own: shared weights, gradient buffers, the loss.
    """
    count = engine.accumulate_steps
    if count != schedule.micro_batches:
        raise ValueError(
            f"the schedule is for {schedule.micro_batches} micro-batches, and there are now "
            f"{count}: call reshape_schedule again"
        )
    if static_scheduler:
        word = schedule.passes[engine.stage_id].lower()
        return "".join(f"{c}{word[:i].count(c)};" for i, c in enumerate(word))

    def run_passes(data: Any) -> None:
        engine.accumulate_steps = count
        _follow(engine, schedule, type(engine)._wrap_data(engine, data))

    engine.accumulate_steps, engine._wrap_data = 0, run_passes
    try:
        return PipelineParallel.forward_backward_pipeline(engine, data, scaler, **options)
    finally:
        engine.accumulate_steps = count
        del engine._wrap_data


def _follow(engine: Any, schedule: Schedule, micro_batches: Any) -> None:
    links = Overlapped(engine, schedule) if schedule.overlap else Blocking(engine)
    stage = _Stage(engine, micro_batches)
    for kind in schedule.orders[engine.stage_id]:
        match kind:
            case Kind.FORWARD_RECV:
                stage.inputs.append(links.recv_forward())
            case Kind.FORWARD:
                stage.forward()
            case Kind.FORWARD_SEND:
                links.send_forward(stage.outputs[0])
                engine._release_output(stage.outputs.popleft())
            case Kind.BACKWARD_RECV:
                stage.output_gradients.append(links.recv_backward())
            case Kind.BACKWARD:
                stage.backward()
            case Kind.BACKWARD_SEND:
                links.send_backward(stage.input_gradients.popleft())
    links.finish()


class _Stage:
    """Queues between this stage's passes and its transfers, oldest micro-batch first."""

    def __init__(self, engine: Any, micro_batches: Any):
        self._engine, self._micro_batches = engine, micro_batches
        self._first, self._last = engine.is_pipeline_first_stage(), engine.is_pipeline_last_stage()
        self._in_flight: deque[tuple[int, Any, Any]] = deque()
        self._begun = 0
        self.inputs: deque[Any] = deque()
        self.outputs: deque[Any] = deque()
        self.output_gradients: deque[Any] = deque()
        self.input_gradients: deque[Any] = deque()

    def forward(self) -> None:
        received = None if self._first else self.inputs.popleft()
        output = self._engine._forward_step(
            _unpack(received)[0], self._micro_batches, step_id=self._begun
        )
        if hasattr(self._engine, "_maybe_loss_compute"):  # such releases return two more values
            output = output[0]
        output = _pack(output)
        self._in_flight.append((self._begun, received, output))
        self._begun += 1
        if not self._last:
            self.outputs.append(output)

    def backward(self) -> None:
        index, received, output = self._in_flight.popleft()
        gradient = None if self._last else self.output_gradients.popleft()
        gradient = self._engine._backward_step(received, output, gradient, step_id=index)
        if not self._first:
            self.input_gradients.append(gradient)
