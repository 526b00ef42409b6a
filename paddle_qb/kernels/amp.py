"""Computing in the dtypes that are written, inside a model that trains under AMP."""

import contextlib
from collections.abc import Iterator

import paddle


@contextlib.contextmanager
def amp_off() -> Iterator[None]:
    """Unlike `auto_cast(enable=False)`, this does not leave AMP's global dtype at float16."""
    tracer = paddle.base.framework._dygraph_tracer()
    level, tracer._amp_level = tracer._amp_level, paddle.base.core.AmpLevel.O0
    try:
        yield
    finally:
        tracer._amp_level = level
