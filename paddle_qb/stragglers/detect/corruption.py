"""Silent data corruption (SDC): replicas whose weights differ, and wrong known answers."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from paddle_qb.log import name_ranks
from paddle_qb.stragglers.detect.findings import Cause, Finding


@dataclass(frozen=True)
class SdcCheck:
    """One rank's result."""

    checksums: Mapping[str, int]
    """The checksum of each replica set. Ranks that must hold the same weights use the same name."""
    computed_right: bool
    reduced_right: bool


def find_corruption(step: int, checks: Mapping[int, SdcCheck]) -> list[Finding]:
    """`checks` are by rank."""
    verdicts = _odd_replicas(checks)
    if wrong := [rank for rank, check in checks.items() if not check.computed_right]:
        verdicts.append((wrong, True, "A matrix product with a known answer came out wrong."))
    if wrong := [rank for rank, check in checks.items() if not check.reduced_right]:
        evidence = "An all-reduce with a known answer came out wrong."
        if len(wrong) == len(checks):
            evidence += " It did on every rank, so the evidence cannot tell where."
        verdicts.append((wrong, len(wrong) < len(checks), evidence))
    return [
        Finding(
            cause=Cause.CORRUPTION,
            ranks=tuple(sorted(ranks)),
            bad_worker=blamed,
            first_step=step,
            size=None,
            evidence=evidence,
        )
        for ranks, blamed, evidence in verdicts
    ]


def first_of_each(findings: Iterable[Finding]) -> list[Finding]:
    """Keep the first finding of each kind, since every later check finds the same damage."""
    firsts: dict[tuple[tuple[int, ...], str], Finding] = {}
    for finding in findings:
        firsts.setdefault((finding.ranks, finding.evidence), finding)
    return list(firsts.values())


def _odd_replicas(checks: Mapping[int, SdcCheck]) -> list[tuple[list[int], bool, str]]:
    replicas: dict[str, dict[int, int]] = defaultdict(dict)
    for rank, check in checks.items():
        for name, checksum in check.checksums.items():
            replicas[name][rank] = checksum
    verdicts = {}
    for checksums in replicas.values():
        (commonest, votes), *others = Counter(checksums.values()).most_common()
        if not others:
            continue
        blamed = votes > 1 or len(checksums) == 2
        if not blamed:
            odd = list(checksums)
            evidence = (
                "No two of them hold the same weights. If some parameters are meant to differ, "
                "as experts are, set no_sync = True on those."
            )
        elif votes > others[0][1]:
            odd = [rank for rank, checksum in checksums.items() if checksum != commonest]
            agreeing = name_ranks(set(checksums) - set(odd))
            evidence = f"Replicated weights differ from those on {agreeing}, which agree."
        else:
            odd = list(checksums)
            evidence = "Their replicated weights differ, and no majority tells which are right."
        verdicts[tuple(odd)] = (odd, blamed, evidence)
    return list(verdicts.values())
