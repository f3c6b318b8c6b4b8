"""Give every unit its scheme, and say why."""

from collections.abc import Sequence

from bitwright.allocate.knapsack import choose
from bitwright.allocate.plan import PlannedTensor
from bitwright.allocate.prices import Prices
from bitwright.allocate.request import Unit
from bitwright.errors import BitwrightError
from bitwright.families.weight import Weight
from bitwright.formats.format import Format
from bitwright.formats.scheme import FLOAT, Scheme, parse_scheme
from bitwright.sizes import format_size


def allocate(
    target: Format, units: list[Unit], prices: Prices, budget: int | None, evidence: str
) -> list[PlannedTensor]:
    def loss(weight: Weight, scheme: Scheme) -> float:
        return 0.0 if scheme == FLOAT else prices[weight.name][scheme]

    options = [[(u.nbytes(target, s), sum(loss(w, s) for w in u.weights)) for s in u.schemes] for u in units]
    chosen = [0] * len(units) if budget is None else choose(options, budget)
    planned = {}
    for unit, priced, index in zip(units, options, chosen, strict=True):
        reason = unit.reason or f"{evidence}: {_trade(unit.schemes, priced, index)}"
        if len(unit.weights) > 1:
            reason += f"; one scheme for {', '.join(weight.part for weight in unit.weights)}, which the runtime fuses"
        for weight in unit.weights:
            scheme = unit.schemes[index]
            planned[weight.name] = _entry(target, weight, scheme, float(f"{loss(weight, scheme):.4g}"), reason)
    return [planned[name] for name in target.inventory.weights]


def check_entries(target: Format, entries: Sequence[PlannedTensor]) -> list[PlannedTensor]:
    """Check a plan that a person may have edited, and bring its derived fields up to date."""
    by_name = {entry.name: entry for entry in entries}
    weights = target.inventory.weights
    if len(by_name) != len(entries):
        raise BitwrightError("The plan lists a tensor twice. Remove one of the entries.")
    if odd := sorted(by_name.keys() ^ weights.keys()):
        raise BitwrightError(f"{odd[0]} is in only one of the plan and the model. Make a plan for this model.")
    checked: list[PlannedTensor] = []
    fused: dict[str, Scheme] = {}
    for name, weight in weights.items():
        entry = by_name[name]
        scheme, legal = scheme_of(target, entry), [*target.schemes(weight), FLOAT]
        if scheme not in legal:
            raise BitwrightError(
                f"The plan gives {name} the scheme {entry.scheme}, which {target.name} cannot hold there. "
                f"Use one of: {', '.join(map(str, legal))}."
            )
        if weight.quantizable and fused.setdefault(target.unit(weight), scheme) != scheme:
            raise BitwrightError(f"The plan gives {name} another scheme than the tensors fused with it. Give them one.")
        edited = entry.bytes != target.nbytes(weight, scheme)
        loss, reason = (None, "edited in the plan") if edited else (entry.predicted_loss, entry.reason)
        checked.append(_entry(target, weight, scheme, loss, reason))
    return checked


def scheme_of(target: Format, entry: PlannedTensor) -> Scheme:
    try:
        bits, group = parse_scheme(entry.scheme)
    except BitwrightError as error:
        raise BitwrightError(f"In the plan's entry for {entry.name}: {error}") from error
    return Scheme(bits, target.default_group if group is None else group)


def _entry(target: Format, weight: Weight, scheme: Scheme, loss: float | None, reason: str) -> PlannedTensor:
    return PlannedTensor(
        name=weight.name,
        role=weight.role,
        layer=weight.layer,
        shape=weight.shape,
        scheme=str(scheme),
        bytes=target.nbytes(weight, scheme),
        predicted_loss=loss,
        reason=reason,
    )


def _trade(schemes: Sequence[Scheme], priced: list[tuple[int, float]], index: int) -> str:
    """The best upgrade that was passed over."""
    size, loss = priced[index]
    upgrades = [
        ((loss - x) / (n - size), scheme, n, x) for scheme, (n, x) in zip(schemes, priced, strict=True) if n > size
    ]
    if not upgrades or max(upgrades)[0] <= 0:
        return "more bytes would gain nothing"
    _, scheme, larger, lower = max(upgrades)
    return f"{scheme} would save {loss - lower:.2g} for {format_size(larger - size)} more, which buys more elsewhere"
