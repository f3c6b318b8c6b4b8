"""From units and their predicted losses to the entries of a plan, and the check of entries that were edited."""

from collections import defaultdict
from collections.abc import Sequence

from bitwright.allocate.knapsack import Option, frontier
from bitwright.allocate.plan import PlannedTensor
from bitwright.allocate.prices import Prices
from bitwright.allocate.units import Unit
from bitwright.codecs.scheme import ANY_GROUP, FLOAT, Scheme, parse_scheme
from bitwright.errors import BitwrightError
from bitwright.formats.base import Format, WeightRules
from bitwright.model.weights.weight import Weight
from bitwright.sizes import format_size

_CURVE_POINTS = 64


def allocate(
    target: Format, units: list[Unit], prices: Prices, options: list[list[Option]], chosen: list[int], evidence: str
) -> list[PlannedTensor]:
    """Return the plan's entry for every weight, given the index of the option that was chosen for each unit.

    `evidence` says where the predicted losses come from, and starts the reason of a unit that had a choice.
    """
    # A weight has one scheme and one loss, or one for each expert where its experts are units of their own.
    schemes: dict[Weight, list[Scheme]] = defaultdict(list)
    losses: dict[Weight, list[float]] = defaultdict(list)
    reasons = {}
    for unit, unit_options, index in zip(units, options, chosen, strict=True):
        scheme = unit.schemes[index]
        reason = _reason(unit, unit_options, index, evidence)
        for weight in unit.weights:
            schemes[weight].append(scheme)
            losses[weight].append(_loss(prices, unit, weight, scheme))
            reasons[weight] = reason
    return [
        planned(target, weight, schemes[weight], _four_digits(sum(losses[weight])), reasons[weight])
        for weight in target.inventory.weights.values()
    ]


def size_curve(options: list[list[Option]]) -> tuple[Option, ...]:
    """Return the bytes and predicted loss of the best plans of other sizes, smallest first."""
    return tuple((size, _four_digits(loss)) for size, loss in frontier(options, _CURVE_POINTS))


def priced_options(target: Format, units: list[Unit], prices: Prices) -> list[list[Option]]:
    """Return the knapsack's options: for each unit, the bytes and the predicted loss of each of its schemes."""

    def option(unit: Unit, scheme: Scheme) -> Option:
        return unit.nbytes(target, scheme), sum(_loss(prices, unit, weight, scheme) for weight in unit.weights)

    return [[option(unit, scheme) for scheme in unit.schemes] for unit in units]


def _loss(prices: Prices, unit: Unit, weight: Weight, scheme: Scheme) -> float:
    """Return the predicted loss of a unit's part of one weight. A weight without a prediction loses nothing."""
    if weight.name not in prices or scheme in unit.exact:
        return 0.0
    return prices[weight.name].loss(scheme, unit.expert)


def check_entries(target: Format, entries: Sequence[PlannedTensor]) -> tuple[Format, list[PlannedTensor]]:
    """Check a plan that a person may have edited.

    Returns:
        The format for the plan's schemes, and the entries with their derived fields up to date.
    """
    by_name = {entry.name: entry for entry in entries}
    weights = target.inventory.weights
    if len(by_name) != len(entries):
        raise BitwrightError("The plan lists a tensor twice. Remove one of the entries.")
    unmatched = by_name.keys() ^ weights.keys()
    if unmatched:
        raise BitwrightError(f"{min(unmatched)} is in only one of the plan and the model. Make a plan for this model.")
    target = target.for_schemes({scheme for entry in entries for scheme in schemes_of(target, entry)})

    checked = []
    schemes_of_group: dict[str, tuple[Scheme, ...]] = {}
    for name, weight in weights.items():
        entry = by_name[name]
        schemes = schemes_of(target, entry)
        rules = target.rules(weight)
        _check_legal(target, weight, rules, entry, schemes)
        if rules.is_roundable and schemes_of_group.setdefault(rules.fused_group, schemes) != schemes:
            raise BitwrightError(f"The plan gives {name} another scheme than the tensors fused with it. Give them one.")
        checked.append(_refreshed(target, weight, entry, schemes))
    return target, checked


def _check_legal(
    target: Format, weight: Weight, rules: WeightRules, entry: PlannedTensor, schemes: Sequence[Scheme]
) -> None:
    """Refuse an entry with a scheme that its weight cannot have, or with the wrong number of schemes."""
    legal = (*rules.schemes, FLOAT) if rules.may_float else rules.schemes
    is_per_expert = target.mixes_experts and len(schemes) == weight.matrices
    if not set(schemes) <= set(legal) or not (len(schemes) == 1 or is_per_expert):
        raise BitwrightError(
            f"The plan gives {weight.name} the scheme {entry.scheme}, which {target.name} cannot hold there. "
            f"Use one of: {', '.join(map(str, legal))}."
        )


def _refreshed(target: Format, weight: Weight, entry: PlannedTensor, schemes: Sequence[Scheme]) -> PlannedTensor:
    """Return an entry made anew from the model. If it was edited, its loss and reason no longer hold, and go."""
    fresh = planned(target, weight, schemes, entry.predicted_loss, entry.reason)
    fresh = fresh.model_copy(update={"checksum": entry.checksum})
    if fresh.edited or fresh.bytes != entry.bytes:
        return planned(target, weight, schemes, None, "edited in the plan")
    return fresh


def schemes_of(target: Format, entry: PlannedTensor) -> tuple[Scheme, ...]:
    """Return an entry's one scheme, or one for each expert. A bare width gets the format's default group size."""
    try:
        parsed = [parse_scheme(text) for text in entry.scheme.split(",")]
    except BitwrightError as error:
        raise BitwrightError(f"In the plan's entry for {entry.name}: {error}") from error
    return tuple(
        Scheme(scheme.bits, target.default_group) if scheme.group == ANY_GROUP and not scheme.name else scheme
        for scheme in parsed
    )


def planned(
    target: Format, weight: Weight, schemes: Sequence[Scheme], loss: float | None, reason: str
) -> PlannedTensor:
    """Return the plan's entry for a weight that has one scheme, or one for each expert."""
    if len(set(schemes)) == 1:
        schemes = schemes[:1]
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


def _reason(unit: Unit, options: list[Option], index: int, evidence: str) -> str:
    """Return the plan's explanation of why a unit has the scheme at `index`."""
    reason = unit.reason
    if not reason:
        is_expert = unit.expert is not None
        trade = "each expert by its own loss" if is_expert else _best_upgrade(unit.schemes, options, index)
        reason = f"{evidence}: {trade}"
        if unit.schemes[index] in unit.exact:
            reason += "; its weights are on this grid already"
    if len(unit.weights) > 1:
        parts = ", ".join(dict.fromkeys(weight.part for weight in unit.weights))
        reason += f"; one scheme for {parts}, which the runtime fuses"
    return reason


def _best_upgrade(schemes: Sequence[Scheme], options: list[Option], index: int) -> str:
    """Describe the larger scheme that would have saved the most loss per byte, and was passed over."""
    chosen_size, chosen_loss = options[index]
    upgrades = [
        ((chosen_loss - loss) / (size - chosen_size), scheme, size - chosen_size, chosen_loss - loss)
        for scheme, (size, loss) in zip(schemes, options, strict=True)
        if size > chosen_size
    ]
    if not upgrades or max(upgrades)[0] <= 0:
        return "more bytes would gain nothing"
    _, scheme, extra_bytes, saved_loss = max(upgrades)
    return f"{scheme} would save {saved_loss:.2g} for {format_size(extra_bytes)} more, which buys more elsewhere"


def _four_digits(loss: float) -> float:
    return float(f"{loss:.4g}")
