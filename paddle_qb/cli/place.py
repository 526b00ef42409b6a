"""Choose which expert-parallel rank holds which expert, from recorded loads. No route changes."""

import argparse
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from paddle_qb.placement.forecast import Forecast, Plan
    from paddle_qb.placement.loads import RunLoads
    from paddle_qb.placement.slots import Placement

_OUR_FORMAT = "paddle-qb"
_AS_NUMBERED = "numbered"
_UNEVEN_NODES = 1.05


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "folder",
        type=Path,
        metavar="RUN|DUMP",
        help="a run log's folder, a server's record of loads, or an array of loads or routes",
    )
    add("--ranks", type=int, metavar="N", help="the EP degree (default: the run's)")
    add(
        "--spare",
        type=int,
        metavar="N",
        help="a rank has experts // ranks + N slots (default: as few as hold the experts)",
    )
    add("-o", "--output", type=Path, metavar="FILE", help="write the placement to this file")
    add(
        "--format",
        default=_OUR_FORMAT,
        metavar="SERVER",
        help="write a map for sglang, vllm-ascend or tensorrt-llm, and not a file for `renumber`",
    )
    add(
        "--num-groups",
        type=int,
        metavar="N",
        help="expert groups to keep together (default: the model's); a server's map may take 1",
    )
    add(
        "--across-resumes",
        action="store_true",
        help="use loads from before the last resume too; only if it renumbered nothing",
    )
    add(
        "--layers",
        type=int,
        metavar="N",
        help="for a map: the served model's layers, dense ones too (default: to the last routed)",
    )
    add(
        "--first-layer",
        type=int,
        metavar="N",
        help="for a map: the number of the first routed layer, if the layers' names do not give it",
    )
    add(
        "--ranks-per-node",
        type=int,
        metavar="N",
        help="keep each group within a node of N ranks (default: 8 for a map)",
    )
    add(
        "--from",
        dest="start",
        metavar="FILE",
        help=f"make only worthwhile moves, from this placement or map, or from `{_AS_NUMBERED}`",
    )
    add(
        "--model",
        type=Path,
        metavar="FOLDER",
        help="the checkpoint or config.json behind a dump, for its groups, layers and type",
    )
    add("--tokens", type=int, metavar="N", help="for routes: the tokens of one micro-batch")
    add(
        "--tensor-parallel",
        type=int,
        metavar="N",
        help="for vllm-ascend, whose choice among copies depends on it (default: 1)",
    )
    add(
        "--unlisted-model",
        action="store_true",
        help="write a map even if the server is not known to take one for this model",
    )


def run(arguments: argparse.Namespace) -> None:
    from paddle_qb.placement.maps import map_text, write_map

    server = None if arguments.format == _OUR_FORMAT else arguments.format
    _check_options(arguments, server)
    loads, plan = _plan(arguments, server)
    for_map = {
        "num_layers": loads.num_layers if arguments.layers is None else arguments.layers,
        "first_layer": arguments.first_layer,
        "unlisted_model": arguments.unlisted_model,
    }
    if server:  # A fit may take minutes, so check first that the map can be written.
        map_text(plan.present, server, arguments.output, **for_map)

    result = plan.fit(progress=True)
    placement = result.placement
    assert placement is not None
    notes = [*_on_groups(result, placement, loads, arguments), *result.notes]
    print(*_table(result), "", result.summary(), _moves(placement, plan), *notes, sep="\n")
    if server:
        usage = write_map(placement, server, arguments.output, **for_map)
        if server == "vllm-ascend" and placement.shape.slots > placement.num_experts:
            print(f"The figures are for --tensor-parallel {arguments.tensor_parallel or 1}.")
        print(_checkpoint(loads, server), f"Wrote {arguments.output}. {usage}", sep="\n")
    elif arguments.output:
        placement.save(arguments.output)
        next_step = _next_step(placement, arguments.output) if result.worthwhile else ""
        print(f"Wrote {arguments.output}. {next_step}".strip())


def _check_options(arguments: argparse.Namespace, server: str | None) -> None:
    from paddle_qb.placement.servers import VLLM_ASCEND, require_server

    output = arguments.output
    if server is not None:
        require_server(server)
        if output is None:
            raise ValueError("--format needs a file to write: give -o FILE")
    elif arguments.layers is not None or not (arguments.first_layer is None or arguments.start):
        raise ValueError("--layers and --first-layer are for a server's map: give --format")
    if arguments.tensor_parallel is not None and server != VLLM_ASCEND:
        raise ValueError(f"--tensor-parallel matters only with --format {VLLM_ASCEND}")
    if arguments.tokens is not None and arguments.tokens < 1:
        raise ValueError(f"--tokens must be at least 1, not {arguments.tokens}")
    if output is None:
        return
    if output.is_dir() or not output.absolute().parent.is_dir():
        raise ValueError(f"-o must name a file in a folder that exists, not {output}")
    if output.suffix in (".jsonl", ".npz") and output.exists():
        raise ValueError(f"{output} may be part of a run log, and is not replaced")
    if output.exists() and arguments.folder.exists() and output.samefile(arguments.folder):
        raise ValueError(f"{output} holds the loads, and is not replaced")


def _plan(arguments: argparse.Namespace, server: str | None) -> tuple["RunLoads", "Plan"]:
    from paddle_qb.placement.forecast import Plan
    from paddle_qb.placement.servers import VLLM_ASCEND
    from paddle_qb.placement.sources import Source
    from paddle_qb.placement.start import read_start

    source = Source(
        arguments.folder,
        arguments.model,
        across_resumes=arguments.across_resumes,
        tokens=arguments.tokens,
    )
    if server == VLLM_ASCEND and source.may_have_hash_layers:
        raise ValueError(
            "some layers have no loads, and vllm-ascend counts those that route by hash but not "
            "dense ones: give the checkpoint or its config.json as --model"
        )
    shape = {name: getattr(arguments, name) for name in ("ranks", "spare", "ranks_per_node")}
    start = None
    if arguments.start not in (None, _AS_NUMBERED):
        start = read_start(Path(arguments.start), source.run, shape["ranks"], arguments.first_layer)
        shape = {name: getattr(start, name) if n is None else n for name, n in shape.items()}
    if not server and start is None:  # A checkpoint has no room for copies.
        shape["spare"] = shape["spare"] or 0
    loads = source.under(start)
    groups = arguments.num_groups
    if groups is None and start is not None and start.num_groups > 1:
        groups = start.num_groups
    plan = Plan(
        loads,
        **shape,
        num_groups=groups,
        server=server,
        tensor_parallel=1 if arguments.tensor_parallel is None else arguments.tensor_parallel,
        start=start,
        from_present=arguments.start is not None,
    )
    counts_layers = server == VLLM_ASCEND or arguments.first_layer is not None
    knows_the_others = loads.model and not loads.missing_stages and arguments.first_layer is None
    if counts_layers and not (plan.is_complete or knows_the_others):
        raise ValueError("layers are missing, so counting the others would give them wrong numbers")
    return loads, plan


def _table(result: "Forecast") -> list[str]:
    from paddle_qb.log import printable

    rows = [
        *zip(map(printable, result.layers), result.now, result.placed, strict=True),
        ("overall", result.overall_now, result.overall_placed),
    ]
    width = max(len(name) for name, _, _ in rows)
    judged = f"{result.fitted_on} {result.samples} and judged on the {result.judged_on} after them"
    return [
        f"Busiest rank / mean rank, fitted on {judged if result.judged_on else 'all the loads'}:",
        f"{'layer':<{width}}     now  placed",
        *(f"{name:<{width}}  {now:6.3f}  {placed:6.3f}" for name, now, placed in rows),
    ]


def _moves(placement: "Placement", plan: "Plan") -> str:
    moves, slots = plan.moves_to(placement), placement.slots.size
    if not moves:
        return "No expert moves: the present placement stays."
    what = "experts and copies" if placement.spare else "experts"
    return f"{moves:,} of {slots:,} {what} move to another rank ({moves / slots:.0%})."


def _on_groups(
    result: "Forecast", placement: "Placement", loads: "RunLoads", arguments: argparse.Namespace
) -> list[str]:
    shape = placement.shape
    if shape.num_groups == 1:
        if not loads.is_dump or loads.model or arguments.num_groups:
            return []
        return [
            "The file does not say whether routing is group-limited. If it is, as in DeepSeek-V3, "
            "give --model or --num-groups."
        ]
    if shape.ranks_per_node is None:
        if shape.num_groups > shape.ranks:
            return []
        return [
            f"A checkpoint keeps each of the {shape.num_groups} groups on ranks of its own. A "
            "server's map (--format) need only keep it within a node, and so can balance better."
        ]
    nodes = sum(shape.groups_on_nodes(row).sum() for row in placement.slots)
    nodes /= len(placement.slots) * shape.num_groups
    if nodes > 1:
        return [f"A group is on {nodes:.1f} of the {shape.nodes} nodes, on average."]
    if result.busiest_node < _UNEVEN_NODES:
        return []
    return [
        f"Each group stays within a node, so the busiest node has {result.busiest_node:.2f}x the "
        "mean load. With --num-groups 1 the nodes get even, but a token reaches more of them."
    ]


def _checkpoint(loads: "RunLoads", server: str) -> str:
    """A map names experts by their numbers, so it is wrong for a checkpoint with other numbers."""
    from paddle_qb.placement.start import described

    model = loads.model
    source = f"{model.source}, which is " if model and model.source else ""
    text = f"The map is only for the model behind these loads: {source}"
    text += f"{described(model.numbering if model else None)}."
    if model is None or not model.model_type:
        text += f" Give --model to check that {server} takes it, and to count any hash layers."
    return text


def _next_step(placement: "Placement", output: Path) -> str:
    if placement.spare:
        return "A checkpoint has no spare slots: for a server's map, give --format."
    if placement.ranks_per_node and placement.num_groups > 1:
        return "A checkpoint cannot mix groups in a node: for `renumber`, omit --ranks-per-node."
    return f"Next: paddle-qb renumber CHECKPOINT --placement {shlex.quote(str(output))} --out DIR"
