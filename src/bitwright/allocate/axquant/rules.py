"""AXQuant's formulae and floors."""

from collections import Counter
from collections.abc import Sequence

from bitwright.allocate.axquant.schema import Assignment, AxRole, Constraints, Hardware, MtpPolicy, Share
from bitwright.codecs.scheme import Scheme
from bitwright.model.graph.roles import Role

#: The fewest bits for each of AXQuant's roles. A role that is not listed stays at 16.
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
    """Return AXQuant's name for a role."""
    return _ROLES.get(role, "other")


def role_floor(role: Role) -> int:
    """Return the fewest bits that AXQuant's default policy allows for a role."""
    return floor(axquant_role(role), MtpPolicy(), Constraints().lm_head_min_bits)


def is_expressible(scheme: Scheme) -> bool:
    """Say whether an AXQuant plan can state a quantized scheme."""
    if scheme.name:
        return False
    return scheme.bits in _HARDWARE.supported_bits and scheme.group in _HARDWARE.supported_group_sizes


def target_class(bpw: float) -> str:
    """Return AXQuant's label for a size, such as 4bit or 5p5bpw."""
    for bits in (2, 3, 4, 6, 8):
        if abs(bpw - bits) <= 0.35 or (bits == 4 and 4.4 <= bpw <= 5.2):
            return f"{bits}bit"
    return f"{bpw:.1f}bpw".replace(".", "p")


def floor(role: AxRole, mtp: MtpPolicy, head_bits: int) -> int:
    """Return the fewest bits that a tensor of this role may have under a plan's policy."""
    if role.startswith("mtp"):
        if mtp.preserve_external_sidecar:
            return 16
        return mtp.min_bits if mtp.mode == "protected" else _FLOORS["other"]
    return head_bits if role == "lm_head" else _FLOORS.get(role, 16)


def average_bits(assignments: Sequence[Assignment]) -> tuple[float, float]:
    """Return the nominal bits per weight, which count codes alone, and the effective ones, which count scales too."""
    parameters = sum(entry.parameters for entry in assignments) or 1
    nominal = sum(entry.parameters * entry.bits for entry in assignments)
    effective = sum(entry.parameters * entry.storage_bpw for entry in assignments)
    return nominal / parameters, effective / parameters


def distribution(assignments: Sequence[Assignment]) -> dict[str, Share]:
    """Return the number and the fraction of the parameters at each width, by AXQuant's label for the width."""
    counts: Counter[str] = Counter()
    for entry in assignments:
        counts["bf16" if entry.bits == 16 else f"{entry.bits}bit"] += entry.parameters
    total = counts.total() or 1
    return {label: Share(parameters=count, fraction=count / total) for label, count in sorted(counts.items())}
