"""These classes and helpers make the report of `inspect`, whatever kind of file it was given."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from pydantic import BaseModel, computed_field


class Item(NamedTuple):
    """An item is one tensor, as far as a file describes it."""

    role: str
    scheme: str
    parameters: int | None = None
    nbytes: float | None = None
    name: str = ""


class RoleSummary(BaseModel):
    """This sums up the tensors of one role. A figure is None if any of them lacks it."""

    role: str
    tensors: int
    parameters: int | None
    bytes: int | None
    bpw: float | None
    #: How many tensors have each scheme.
    schemes: dict[str, int]


class Total(BaseModel):
    """A total is a figure that the file states, beside the same figure worked out from its details."""

    name: str
    stated: int | float
    recomputed: int | float
    agrees: bool


class Inspection(BaseModel):
    """This is the result of `inspect`. A figure that the file does not give is None."""

    kind: str
    name: str
    family: str | None = None
    parameters: int | None = None
    bytes: int | None = None
    bpw: float | None = None
    roles: list[RoleSummary] = []
    #: Other counts that matter for this kind of file.
    counts: dict[str, int] = {}
    totals: list[Total] = []
    #: Rules of the format that the file breaks.
    problems: list[str] = []
    notes: list[str] = []

    @computed_field  # type: ignore[prop-decorator]
    @property
    def consistent(self) -> bool:
        """This tells whether the file breaks no rule, and all its totals agree."""
        return not self.problems and all(total.agrees for total in self.totals)


def summarize(kind: str, name: str, family: object, items: Iterable[Item]) -> Inspection:
    """Start an inspection with the items' totals, overall and by role, with the largest role first."""
    by_role: dict[str, list[Item]] = defaultdict(list)
    for item in items:
        by_role[item.role].append(item)
    whole = _summarize_role("", [item for members in by_role.values() for item in members])
    roles = [_summarize_role(role, members) for role, members in by_role.items()]
    return Inspection(
        kind=kind,
        name=name,
        family=family if isinstance(family, str) else None,
        parameters=whole.parameters,
        bytes=whole.bytes,
        bpw=whole.bpw,
        roles=sorted(roles, key=lambda role: -(role.bytes or role.tensors)),
    )


def total(name: str, stated: object, recomputed: float, tolerance: float = 0.0) -> list[Total]:
    """Return a list of one `Total`, or an empty list where the file states no usable number."""
    if isinstance(stated, bool) or not isinstance(stated, int | float) or not -1e30 < stated < 1e30:
        return []
    return [Total(name=name, stated=stated, recomputed=recomputed, agrees=abs(stated - recomputed) <= tolerance)]


def problem(rule: str, breaches: Iterable[str]) -> list[str]:
    """Return a list of one line for all the tensors that break a rule, or an empty list if none does."""
    names = list(breaches)
    if not names:
        return []
    others = f" and {len(names) - 1:,} more" if len(names) > 1 else ""
    return [f"{rule}: {names[0]}{others}."]


def _summarize_role(role: str, items: list[Item]) -> RoleSummary:
    counts = [item.parameters for item in items]
    sizes = [item.nbytes for item in items]
    parameters = sum(filter(None, counts)) if items and None not in counts else None
    nbytes = math.fsum(filter(None, sizes)) if items and None not in sizes else None
    return RoleSummary(
        role=role,
        tensors=len(items),
        parameters=parameters,
        bytes=None if nbytes is None else round(nbytes),
        bpw=8 * nbytes / parameters if parameters and nbytes is not None else None,
        schemes=dict(Counter(item.scheme for item in items).most_common()),
    )
