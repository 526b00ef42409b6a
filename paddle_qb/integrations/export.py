"""A balanced model's export, which must route as its training did.

`save_pretrained` converts tensors by rules that the model gives. Those of several families round
the gate's weight or its bias to 16 bits, which sends tokens to other experts.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any

from paddle_qb.balance.discovery import Model, named_layers
from paddle_qb.integrations.framework_bias import BIAS

_EXPORT_RULES = "_gen_inv_aoa_config"
_IMPORT_RULES = "_gen_aoa_config"
_ROUTING_TENSOR = re.compile(rf"\.gate\.weight\b|\b{BIAS}\b")
_CAST = re.compile(r"\s*,\s*(?:src_|dst_)?dtype\s*=\s*'\w+'")


def keep_routes_in_exports(model: Model) -> None:
    """Export gates and biases in the dtype that they have. This lasts beyond `detach`."""
    for _, layer in named_layers(model):
        attributes = vars(layer)
        if getattr(attributes.get(_EXPORT_RULES), "func", None) is _rules_without_casts:
            continue
        # If there are no export rules, the framework runs the import rules backwards.
        for name, extras in (_EXPORT_RULES, {}), (_IMPORT_RULES, {"aoa_config_reverse": True}):
            if name in attributes or hasattr(type(layer), name):
                rules = functools.partial(_rules_without_casts, getattr(layer, name), extras)
                attributes[_EXPORT_RULES] = rules
                break


def _rules_without_casts(
    framework_rules: Callable[..., dict[str, Any]],
    extras: dict[str, Any],
    *args: Any,
    **kwargs: Any,
) -> dict[str, Any]:
    rules = framework_rules(*args, **kwargs)
    statements = [
        _CAST.sub("", each) if _ROUTING_TENSOR.search(each) else each
        for each in rules["aoa_statements"]
    ]
    return rules | extras | {"aoa_statements": statements}
