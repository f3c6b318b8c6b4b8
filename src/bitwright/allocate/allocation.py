"""Give every unit its scheme, and say why."""

from collections import defaultdict
from collections.abc import Sequence

from bitwright.allocate.knapsack import Option, frontier
from bitwright.allocate.plan import PlannedTensor
from bitwright.allocate.prices import Prices
from bitwright.allocate.units import Unit
from bitwright.codecs.scheme import ANY_GROUP, FLOAT, Scheme, parse_scheme
from bitwright.errors import BitwrightError
from bitwright.formats.base import Format
from bitwright.model.weights.weight import Weight
from bitwright.sizes import format_size

_CURVE_POINTS = 64


def allocate(
    target: Format, units: list[Unit], prices: Prices, options: list[list[Option]], chosen: list[int], evidence: str
) -> list[PlannedTensor]:
    choices: dict[Weight, list[tuple[Scheme, float]]] = defaultdict(list)
    reasons = {}
    for unit, priced, index in zip(units, options, chosen, strict=True):
        trade = _trade(unit.schemes, priced, index) if unit.expert is None else "each expert by its own loss"
        reason = unit.reason or f"{evidence}: {trade}"
        if unit.schemes[index] in unit.exact and not unit.reason:
            reason += "; its weights are on this grid already"
        if len(unit.weights) > 1:
            parts = ", ".join(dict.fromkeys(weight.part for weight in unit.weights))
            reason += f"; one scheme for {parts}, which the runtime fuses"
        for weight in unit.weights:
            choices[weight].append((unit.schemes[index], _loss(prices, unit, weight, unit.schemes[index])))
            reasons[weight] = reason
    return [
        planned(target, w, [s for s, _ in choices[w]], float(f"{sum(x for _, x in choices[w]):.4g}"), reasons[w])
        for w in target.inventory.weights.values()
    ]


def size_curve(options: list[list[Option]]) -> tuple[Option, ...]:
    return tuple((size, float(f"{loss:.4g}")) for size, loss in frontier(options, _CURVE_POINTS))


def priced_options(target: Format, units: list[Unit], prices: Prices) -> list[list[Option]]:
    """Per unit and scheme: its bytes and its loss."""
    return [[(u.nbytes(target, s), sum(_loss(prices, u, w, s) for w in u.weights)) for s in u.schemes] for u in units]


def _loss(prices: Prices, unit: Unit, weight: Weight, scheme: Scheme) -> float:
    return prices[weight.name].loss(scheme, unit.expert) if weight.name in prices and scheme not in unit.exact else 0.0


def check_entries(target: Format, entries: Sequence[PlannedTensor]) -> list[PlannedTensor]:
    """Check a plan that a person may have edited, and bring its derived fields up to date."""
    by_name = {entry.name: entry for entry in entries}
    weights = target.inventory.weights
    if len(by_name) != len(entries):
        raise BitwrightError("The plan lists a tensor twice. Remove one of the entries.")
    if odd := sorted(by_name.keys() ^ weights.keys()):
        raise BitwrightError(f"{odd[0]} is in only one of the plan and the model. Make a plan for this model.")
    target.validate_request({scheme for entry in entries for scheme in schemes_of(target, entry)})
    checked: list[PlannedTensor] = []
    fused: dict[str, tuple[Scheme, ...]] = {}
    for name, weight in weights.items():
        entry = by_name[name]
        schemes, legal = schemes_of(target, entry), [*target.schemes(weight), *([FLOAT] * target.may_float(weight))]
        if not set(schemes) <= set(legal) or len(schemes) not in (1, weight.matrices if target.mixes_experts else 1):
            raise BitwrightError(
                f"The plan gives {name} the scheme {entry.scheme}, which {target.name} cannot hold there. "
                f"Use one of: {', '.join(map(str, legal))}."
            )
        if target.rounds(weight) and fused.setdefault(target.unit(weight), schemes) != schemes:
            raise BitwrightError(f"The plan gives {name} another scheme than the tensors fused with it. Give them one.")
        fresh = planned(target, weight, schemes, entry.predicted_loss, entry.reason)
        kept = fresh.model_copy(update={"checksum": entry.checksum})
        edited = kept.edited or kept.bytes != entry.bytes
        checked.append(planned(target, weight, schemes, None, "edited in the plan") if edited else kept)
    return checked


def schemes_of(target: Format, entry: PlannedTensor) -> tuple[Scheme, ...]:
    """One scheme, or one for each expert."""
    try:
        parsed = [parse_scheme(text) for text in entry.scheme.split(",")]
    except BitwrightError as error:
        raise BitwrightError(f"In the plan's entry for {entry.name}: {error}") from error
    return tuple(Scheme(s.bits, target.default_group) if s.group == ANY_GROUP and not s.name else s for s in parsed)


def planned(
    target: Format, weight: Weight, schemes: Sequence[Scheme], loss: float | None, reason: str
) -> PlannedTensor:
    schemes = schemes if len(set(schemes)) > 1 else schemes[:1]
    return PlannedTensor(
        name=weight.name,
        role=weight.role,
        layer=weight.layer,
        shape=weight.shape,
        scheme=",".join(map(str, schemes)),
        bytes=sum(target.nbytes(weight, scheme) for scheme in schemes) // len(schemes),
        predicted_loss=loss,
        reason=reason,
    ).signed()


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
