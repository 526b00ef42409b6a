"""All uses of private parts of Paddle and `os.environ`. Check this file for each new release."""

from __future__ import annotations

import collections
import contextlib
import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, ParamSpec, TypeAlias, TypeVar

import paddle

Place: TypeAlias = "paddle.base.core.Place"

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

# Tensors and devices

# (shape, dtype, place) -> an uninitialised tensor. `paddle.empty` costs several times as much.
empty = paddle._C_ops.empty
# (shape, value, dtype, place), likewise.
full = paddle._C_ops.full
# (x, y, transpose x, transpose y), likewise.
matmul = paddle._C_ops.matmul
# False once a tensor's memory was released, or offloaded and not restored.
holds_memory = paddle.Tensor._is_initialized
# `==` on places compares identities.
same_place = paddle.base.core.Place._equals

_core, _reshape = paddle.base.core, paddle._C_ops.reshape
_flags = paddle.base.core.globals()
_masked_fill = getattr(paddle._C_ops, "masked_fill", paddle.masked_fill)  # an op in newer releases


def unwritten_floats(shape: list[int], place: Place) -> paddle.Tensor:
    """A float32 tensor for a kernel to fill.

    It is zeroed if Paddle's NaN check is on, because that check would read uninitialised memory.
    """
    if _flags["FLAGS_check_nan_inf"]:
        return full(shape, 0, paddle.float32, place)
    return empty(shape, paddle.float32, place)


def as_dtype(tensor: paddle.Tensor, dtype: paddle.dtype) -> paddle.Tensor:
    """Like `astype`, which takes as long as an op even if there is nothing to cast."""
    return tensor if tensor.dtype is dtype else tensor.astype(dtype)


def zero_masked_rows(rows: paddle.Tensor, mask: paddle.Tensor) -> paddle.Tensor:
    """Zeroes `rows [..., n]` where `mask [...]` is false, in half the public ops' Python time."""
    is_masked = paddle._C_ops.unsqueeze(paddle._C_ops.logical_not(mask), [-1])
    return _masked_fill(rows, is_masked, full([], 0, rows.dtype, rows.place))


def to_device(tensor: paddle.Tensor, place: Place) -> paddle.Tensor:
    """`tensor` itself if it is on `place`, else a copy there."""
    return tensor if same_place(tensor.place, place) else tensor._copy_to(place, True)


def put_along_rows(
    rows: paddle.Tensor, columns: paddle.Tensor, values: paddle.Tensor
) -> paddle.Tensor:
    """`put_along_axis` on axis 1, without the public op's index check, which is a device sync."""
    return paddle._C_ops.put_along_axis(rows, columns, values, 1, "assign", True)


def divide(dividend: paddle.Tensor, divisor: paddle.Tensor) -> paddle.Tensor:
    """Correctly rounded division.

    If the shapes are equal, Paddle's division can be one bit off on a CPU with AVX-512.
    """
    return (dividend.unsqueeze(0) / divisor).squeeze(0)


def default_place(place: Place) -> contextlib.AbstractContextManager[None]:
    """New tensors go to `place` in this block."""
    # Convert to CPUPlace, CUDAPlace and so on. Given a tensor's own `place`, Paddle would use its
    # first GPU.
    typed = paddle.base.framework._get_paddle_place(str(place).removeprefix("Place(")[:-1])
    return paddle.base.framework._dygraph_place_guard(typed)


def current_stream(device: int) -> int:
    """The cudaStream_t on which Paddle runs its ops for that GPU."""
    # `paddle.device.current_stream` wraps this call, and builds three more objects each time.
    return _core._get_current_stream(device).cuda_stream


def is_capturing_cuda_graph() -> bool:
    return _core.is_cuda_graph_capturing()


# Modes

_tracer, _AMP_OFF = paddle.base.framework._dygraph_tracer, paddle.base.core.AmpLevel.O0


class amp_off:
    """Unlike `auto_cast(enable=False)`, this does not leave AMP's global dtype at float16.

    This is a class because a generator would add the time of one Paddle op to each router call.
    """

    __slots__ = ("_level", "_tracer")

    def __enter__(self) -> None:
        self._tracer = tracer = _tracer()
        self._level, tracer._amp_level = tracer._amp_level, _AMP_OFF

    def __exit__(self, _kind: object, _error: object, _traceback: object) -> None:
        self._tracer._amp_level = self._level


def untraced(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Keeps `paddle.jit.to_static` out of `function`.

    A traced call would free tensors whose addresses the kernel holds, and would skip the counters
    that are kept in Python.
    """
    set_tracer, in_dynamic_mode = paddle.base.core.set_eval_frame, paddle.in_dynamic_mode

    @functools.wraps(function)
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        tracer = set_tracer(None)
        try:
            if not in_dynamic_mode():
                raise ValueError("routing cannot be part of a static graph: pass full_graph=False")
            return function(*args, **kwargs)
        finally:
            set_tracer(tracer)

    return call


def is_converted(method: object) -> bool:
    """Whether it is a result of `paddle.jit.to_static`."""
    return isinstance(method, paddle.jit.api.StaticFunction)


def as_function_of(
    source: paddle.Tensor, result: paddle.Tensor, backward: Callable[[paddle.Tensor], paddle.Tensor]
) -> paddle.Tensor:
    """Puts `result` into the autograd graph as a function of `source`.

    `backward` gets the gradient of `result`, in the dtype of `source`, and returns the gradient of
    `source`. The link consists of two views, so it launches no kernel: the first view gets the
    result's memory, and a hook replaces its gradient.

    Use it in place of a PyLayer, which crashes in a second backward pass under `retain_graph`.
    `PyLayer.apply` also leaks a reference to its class, and through that to Paddle's modules and
    every process group. The store's server then runs on while the process exits, and can crash it.
    """
    tracer = _tracer()  # This inlines `amp_off`, to save three Python calls.
    level, tracer._amp_level = tracer._amp_level, _AMP_OFF
    try:
        link = _reshape(source, source.shape)  # `flatten` is cheaper, but has no second derivative.
        result._share_underline_tensor_to(link)
        link._register_grad_hook(backward)
        return _reshape(link, result.shape)
    finally:
        tracer._amp_level = level


_BACKWARD_CALLS = {
    ("paddle.base.dygraph.tensor_patch_methods", "backward"),
    ("paddle.autograd.backward_mode", "backward"),
    ("paddle.base.dygraph.base", "grad"),
}


def is_last_backward() -> bool:
    """For a gradient hook: whether the running pass frees its graph. False if that is unknown.

    Paddle does not pass `retain_graph` to a hook, so we read it from the call on the stack.
    """
    frame = sys._getframe().f_back
    while frame and (frame.f_globals.get("__name__"), frame.f_code.co_name) not in _BACKWARD_CALLS:
        frame = frame.f_back
    return frame is not None and not frame.f_locals.get("retain_graph", True)


def is_end_of_pipeline(stage: paddle.nn.Layer, chunk_id: int | None) -> bool:
    """Whether this chunk of a `PipelineLayer` gives its result to the loss, and not to a stage."""
    end = stage._end_pos if chunk_id is None else stage._end_poss[chunk_id]
    return end == stage._num_layers


# Whether some thread is in backward. It may be false although one is: see balance/backward.py.
is_backward_flag_set = _core.eager._is_run_in_backward


RECOMPUTE_MODULE = "paddle.distributed.fleet.recompute.recompute"
# The functions that run a segment, in the reentrant and non-reentrant forms. Each maps to a local
# variable that both passes share.
_FIRST_PASS = {"forward": "ctx", "_recompute_without_reentrant": "storage"}
_SECOND_PASS = {"backward": "ctx", "unpack": "storage"}


def recompute_context(frame: FrameType, *, second_pass: bool) -> object | None:
    """An object that lives as long as the graph, if `frame` runs that pass of `recompute`."""
    name = (_SECOND_PASS if second_pass else _FIRST_PASS).get(frame.f_code.co_name)
    if name is None or frame.f_globals.get("__name__") != RECOMPUTE_MODULE:
        return None
    return frame.f_locals.get(name)


def is_non_reentrant_second_pass(frame: FrameType) -> bool:
    return frame.f_code.co_name == "unpack" and frame.f_globals.get("__name__") == RECOMPUTE_MODULE


def raw_environment_reader(name: str) -> Callable[[], object]:
    """Reads an environment variable as Python stores it, undecoded; None if it is not set.

    For an unset variable, `os.environ.get` raises and catches two exceptions, which takes a seventh
    of a small router call's time.
    """
    return functools.partial(vars(os.environ)["_data"].get, os.environ.encodekey(name))


# Layers and optimizers


def buffers_of(layer: paddle.nn.Layer) -> dict[str, paddle.Tensor]:
    """The layer's own dict of buffers, which stays current when a buffer is rebound."""
    return layer._buffers


def tensors_of(layer: paddle.nn.Layer) -> collections.ChainMap[str, paddle.Tensor]:
    """The layer's buffers and parameters, even if a buffer became a parameter or the reverse."""
    return collections.ChainMap(layer._buffers, layer._parameters)


def attribute_of(layer: paddle.nn.Layer, name: str) -> Any:
    """`getattr(layer, name, None)`, several times faster for a buffer or a parameter."""
    for store in layer._buffers, layer._parameters:
        if name in store:
            return store[name]
    return getattr(layer, name, None)


def checkpoint_names_of(layer: paddle.nn.Layer) -> dict[str, str]:
    """The name under which a framework's pipeline saves each tensor. Empty for other layers."""
    if not hasattr(layer, "_set_pipeline_name_mapping"):
        return {}
    if getattr(layer, "_pp_to_single_mapping", None) is None:
        layer._set_pipeline_name_mapping()
    return layer._pp_to_single_mapping


def forget_checkpoint_names(layer: paddle.nn.Layer) -> None:
    """Makes a framework's pipeline compute its checkpoint names again when it next needs them."""
    names = ("_pp_to_single_mapping", "_single_to_pp_mapping", "_pipeline_name_mapping")
    vars(layer).update(dict.fromkeys(vars(layer).keys() & names))


def sublayers_of(layer: paddle.nn.Layer) -> dict[str, paddle.nn.Layer]:
    """The layer's own dict of its children."""
    return layer._sub_layers


class UncastLayer(paddle.nn.Layer):
    """A layer that `Layer.to` and AMP can move but not cast. It has hooks for moves and loads."""

    def __init__(self) -> None:
        super().__init__()
        self._cast_to_low_precision = False

    def _after_move(self) -> None:
        pass

    def _before_load(self) -> None:
        pass

    def _apply(self, move: Callable[..., Any], device: Any, _dtype: Any, *args: Any) -> None:
        if device is not None:
            super()._apply(move, device, None, *args)
            self._after_move()

    def _state_dict_impl(self, *args: Any, **kwargs: Any) -> Any:
        # Paddle has no load hook, but only `set_state_dict` walks the layers without their hooks.
        given = inspect.signature(super()._state_dict_impl).bind(*args, **kwargs)
        if not given.arguments.get("use_hook", True):
            self._before_load()
        return super()._state_dict_impl(*args, **kwargs)


def without_casting(
    layer: paddle.nn.Layer, names: Sequence[str], after_move: Callable[[], None]
) -> tuple[str, Callable[..., None]]:
    """Returns a name and a method to set on the layer, so that these tensors are never cast.

    `Layer.to` and AMP can still move them.
    """
    return "_apply", functools.partial(_apply_without_casting, layer, names, after_move)


def _apply_without_casting(
    layer: paddle.nn.Layer,
    names: Sequence[str],
    after_move: Callable[[], None],
    move: Callable[..., Any],
    *args: Any,
) -> None:
    exact = {id(getattr(layer, name, None)) for name in names}

    def move_exactly(tensor: paddle.Tensor, device: Any, dtype: Any, *rest: Any) -> Any:
        return move(tensor, device, None if id(tensor) in exact else dtype, *rest)

    type(layer)._apply(layer, move_exactly, *args)
    after_move()


def forward_pre_hooks_of(layer: paddle.nn.Layer) -> dict[int, Callable[..., Any]]:
    return layer._forward_pre_hooks


def forward_post_hooks_of(layer: paddle.nn.Layer) -> dict[int, Callable[..., Any]]:
    return layer._forward_post_hooks


def has_forward_hooks(layer: paddle.nn.Layer) -> bool:
    """Whether the layer has forward hooks, or its `forward` was replaced."""
    return bool(layer._forward_pre_hooks or layer._forward_post_hooks) or "forward" in vars(layer)


def found_overflow(scaler: Any) -> bool | paddle.Tensor:
    """Whether a `GradScaler`, if there is one, has skipped the last step."""
    found = getattr(scaler, "_cache_found_inf", None)
    return False if found is None else found


def lr_ratio_of(optimizer: Any) -> Any:
    """AdamW's `lr_ratio`, also from inside fleet's wrappers; None if it has none."""
    while optimizer is not None:
        attributes = getattr(optimizer, "__dict__", {})
        if attributes.get("_lr_ratio") is not None:
            return attributes["_lr_ratio"]
        optimizer = attributes.get("_inner_opt", attributes.get("_optim"))
    return None


# Collectives


def job_store() -> Any:
    """The key-value store that all ranks reach, once the process group exists."""
    return paddle.base.core.create_or_get_global_tcp_store()


@contextlib.contextmanager
def custom_group_id(group_id: int) -> Iterator[None]:
    """A group that is made in this block takes this id, and not the next in Paddle's sequence."""
    paddle.distributed.collective._set_custom_gid(group_id)
    try:
        yield
    finally:
        paddle.distributed.collective._set_custom_gid(None)


def communication_methods() -> set[tuple[type, str]]:
    """The class and name of each method in which Python starts a transfer or waits for one."""
    group, task = paddle.base.core.ProcessGroup, paddle.base.core.task
    starts = ("all", "barrier", "broadcast", "gather", "recv", "reduce", "scatter", "send", "_end_")
    owners = (group, *group.__subclasses__())
    methods = {(owner, name) for owner in owners for name in vars(owner) if name.startswith(starts)}
    return methods | {(task, "wait"), (task, "synchronize")}


def is_task(value: object) -> bool:
    """Whether it is the handle of an asynchronous transfer."""
    return isinstance(value, paddle.base.core.task)


def after_this_backward(hook: Callable[[], None]) -> None:
    paddle.base.core.eager._add_backward_final_hook(hook)


def flat_view(tensor: paddle.Tensor) -> paddle.Tensor:
    """A 1-D view of the tensor. It shares memory even if FLAGS_use_stride_kernel is off."""
    view = paddle.Tensor()
    tensor._share_buffer_to(view)
    view.get_tensor()._set_dims([tensor._numel()])
    return view


def slice_view(flat: paddle.Tensor, start: int, stop: int) -> paddle.Tensor:
    """Like `flat[start:stop]`, but it shares memory even if FLAGS_use_stride_kernel is off."""
    return flat._slice(start, stop)


# Pipelines


class PipelineEngine:
    """Gives access to the private parts of fleet's `PipelineParallel`."""

    def __init__(self, pipeline: Any) -> None:
        self.pipeline = pipeline
        self.hybrid_group = pipeline._hcg
        self.is_interleaved = pipeline._layers.get_num_virtual_stages() > 1
        self.release_output = pipeline._release_output
        self.backward = pipeline._backward_step
        self.send_forward = functools.partial(self._transfer, "send_forward")
        self.recv_forward = functools.partial(self._transfer, "recv_forward")
        self.send_backward = functools.partial(self._transfer, "send_backward")
        self.recv_backward = functools.partial(self._transfer, "recv_backward")

    def is_on(self, option: str) -> bool:
        """Whether an option of `pp_configs` is on. It is off in a release that lacks it."""
        return getattr(self.pipeline, f"_{option}", False)

    def map_losses(self, change: Callable[[Any], Any]) -> None:
        layers = self.pipeline._layers
        layers._loss_fn = [None if loss is None else change(loss) for loss in layers._loss_fn]

    def forward(self, inputs: Any, micro_batches: Any, index: int) -> Any:
        """Runs one micro-batch. The inputs and outputs have the form in which stages send them."""
        utils = paddle.distributed.fleet.meta_parallel.pp_utils.utils
        passes_dicts = hasattr(utils, "dict_to_tuple_helper")  # in newer releases
        inputs = utils.tuple_to_dict_helper(inputs)[0] if passes_dicts else inputs
        output = self.pipeline._forward_step(inputs, micro_batches, step_id=index)
        if hasattr(self.pipeline, "_maybe_loss_compute"):  # such releases return two more values
            output = output[0]
        return utils.dict_to_tuple_helper(output) if passes_dicts else output

    def _transfer(self, name: str, *tensors: Any) -> Any:
        method = getattr(self.pipeline._p2p_helper, name)
        return method(*tensors, False, batch_p2p_comm=self.pipeline._use_batch_p2p_comm)

    def step_with(self, loop: Callable[[Any], None], *args: Any, **options: Any) -> Any:
        """Runs the pipeline's own step, with `loop(micro_batches)` in place of its 1F1B loop.

        The pipeline first computes the length of its loop, and then wraps its data. We set the
        number of micro-batches to zero so that it skips its loop, and run our loop when it wraps
        the data. The pipeline still handles shared weights, gradient buffers and the loss.
        """
        pipeline, count = self.pipeline, self.pipeline.accumulate_steps

        def wrap_data(data: Any) -> None:
            pipeline.accumulate_steps = count
            loop(type(pipeline)._wrap_data(pipeline, data))

        pipeline.accumulate_steps, pipeline._wrap_data = 0, wrap_data
        try:
            return type(pipeline).forward_backward_pipeline(pipeline, *args, **options)
        finally:
            pipeline.accumulate_steps = count
            del pipeline._wrap_data
