"""AXQuant's formulae and floors."""

from collections import Counter
from collections.abc import Sequence

from bitwright.allocate.axquant.schema import Assignment, AxRole, Constraints, Hardware, MtpPolicy, Share
from bitwright.codecs.scheme import Scheme
from bitwright.model.graph.roles import Role

_FLOORS = {"expert": 2, "mlp": 2, "attention": 4, "other": 4, "embedding": 8, "router": 8}
_ROLES: dict[Role, AxRole] = {
    Role.EMBEDDING: "embedding",
    Role.HEAD: "lm_head",
    Role.ATTENTION: "attention",
    Role.INDEXER: "attention",
    Role.MLP: "mlp",
    Role.SHARED_EXPERT: "mlp",
    Role.EXPERT: "expert",
    Role.ROUTER: "router",
    Role.SELECTION_BIAS: "router",
    Role.NORM: "norm",
    Role.VISION: "vision",
    Role.AUDIO: "audio",
    Role.MTP: "mtp_block",
}
_HARDWARE = Hardware()


def axquant_role(role: Role) -> AxRole:
    return _ROLES.get(role, "other")


def role_floor(role: Role) -> int:
    """Under AXQuant's default policy."""
    return floor(axquant_role(role), MtpPolicy(), Constraints().lm_head_min_bits)


def is_expressible(scheme: Scheme) -> bool:
    return (
        not scheme.name and scheme.bits in _HARDWARE.supported_bits and scheme.group in _HARDWARE.supported_group_sizes
    )


def target_class(bpw: float) -> str:
    near = [bits for bits in (2, 3, 4, 6, 8) if abs(bpw - bits) <= 0.35 or (bits == 4 and 4.4 <= bpw <= 5.2)]
    return f"{near[0]}bit" if near else f"{bpw:.1f}bpw".replace(".", "p")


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
