import pytest

from paddle_qb.report.names import layer_labels


@pytest.mark.parametrize(
    ("names", "labels"),
    [
        (["gate", "router"], ["gate", "router"]),
        ([f"model.layers.{n}.mlp.experts.router.gate.balancer" for n in (1, 12)], ["1", "12"]),
        ([f"stage {n}: model.layers.0.mlp.gate" for n in (0, 1)], ["0…0", "1…0"]),
        ([f"layers.3.mlp.gate:{kind}" for kind in ("text", "vision")], ["3…text", "3…vision"]),
        (["x" * 40 + n + "y" * 40 for n in "ab"], ["…xxxxayyyyyyyyyyy…", "…xxxxbyyyyyyyyyyy…"]),
        (
            ["language_model.gate", "language_model.gate.gate"],
            ["…guage_model.gate", "…_model.gate.gate"],
        ),
    ],
)
def test_long_names_keep_where_they_differ(names, labels):
    assert layer_labels(names) == labels
