"""Predict what `--rotate` and `--hadamard` would gain at a plan's size, from the prices of a job that lacks them."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from bitwright.allocate.allocation import priced_options
from bitwright.allocate.knapsack import choose
from bitwright.allocate.prices import Price, Prices
from bitwright.allocate.units import Unit
from bitwright.codecs.scheme import Scheme
from bitwright.formats.base import Format
from bitwright.formats.gguf.format import Gguf
from bitwright.model.graph.roles import Role
from bitwright.model.weights.rotation import why_not
from bitwright.model.weights.weight import Weight

#: Gives a weight's losses under an option.
_Variant = Callable[[Weight, Price], dict[Scheme, float]]


def predicted_gains(target: Format, units: Sequence[Unit], prices: Prices, nbytes: int) -> dict[str, float]:
    """Return, by option, the share of the loss that it would save in an output of so many bytes."""
    options = target.options
    is_on_grids = any(unit.exact for unit in units)  # Another basis would take those weights off them.
    is_ruled_out = options.rotate or options.hadamard or target.inventory.readout
    if is_ruled_out or is_on_grids or not any(price.mixed for price in prices.values()):
        return {}
    inventory = target.inventory
    variants: dict[str, _Variant] = {"rotate": _with_scales if why_not(inventory) else _with_rotated_stream}
    if isinstance(target, Gguf) and target.can_take_hadamard:
        variants["hadamard"] = lambda _, price: price.mixed

    def least_loss(variant: _Variant) -> float:
        varied = {
            name: replace(price, losses=variant(inventory.weights[name], price)) for name, price in prices.items()
        }
        priced = priced_options(target, list(units), varied)
        return sum(of_unit[index][1] for of_unit, index in zip(priced, choose(priced, nbytes), strict=True))

    plain = least_loss(lambda _, price: price.losses)
    if not plain:
        return {}
    return {option: round(max(0.0, 1 - least_loss(variant) / plain), 2) for option, variant in variants.items()}


def _is_attention_output(weight: Weight) -> bool:
    return weight.writes_residual and weight.role is Role.ATTENTION


def _with_rotated_stream(weight: Weight, price: Price) -> dict[Scheme, float]:
    """The rotation reaches every input but that of a down projection."""
    return price.losses if weight.writes_residual and not _is_attention_output(weight) else price.mixed


def _with_scales(weight: Weight, price: Price) -> dict[Scheme, float]:
    """Scales reach the dense matrices of the blocks, and the rotation of heads reaches attention's output."""
    if _is_attention_output(weight):
        return price.mixed
    return price.scaled if weight.writer else price.losses
