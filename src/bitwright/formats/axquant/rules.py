"""AXQuant's formulae and floors."""

from collections import Counter
from collections.abc import Sequence

from bitwright.formats.axquant.schema import Assignment, AxRole, MtpPolicy, Share

_FLOORS = {"expert": 2, "mlp": 2, "attention": 4, "other": 4, "embedding": 8, "router": 8}


def floor(role: AxRole, mtp: MtpPolicy, head_bits: int) -> int:
    """The fewest bits that a tensor of this role may have."""
    if role.startswith("mtp"):
        return 16 if mtp.preserve_external_sidecar else mtp.min_bits if mtp.mode == "protected" else _FLOORS["other"]
    return head_bits if role == "lm_head" else _FLOORS.get(role, 16)


def average_bits(assignments: Sequence[Assignment]) -> tuple[float, float]:
    """Nominal and effective bits per weight."""
    parameters = sum(entry.parameters for entry in assignments) or 1
    nominal = sum(entry.parameters * entry.bits for entry in assignments)
    return nominal / parameters, sum(entry.parameters * entry.storage_bpw for entry in assignments) / parameters


def distribution(assignments: Sequence[Assignment]) -> dict[str, Share]:
    counts: Counter[str] = Counter()
    for entry in assignments:
        counts["bf16" if entry.bits == 16 else f"{entry.bits}bit"] += entry.parameters
    return {label: Share(parameters=n, fraction=n / (counts.total() or 1)) for label, n in sorted(counts.items())}
