"""Which calibration windows get gradients.

A backward pass costs more than the forward pass and H together. What it gives needs few tokens: each matrix's
sensitivity, its rows' importance, G, and the weight of attention sinks. H needs many tokens, but hardly needs their
gradients. So only the sampled windows go backward, and the rest go forward only.

The validation windows get gradients too, and take the place of some of the sample.

A model with a readout has only one output for each example, and its tokens differ far more in weight. So all of its
examples get gradients.
"""

from torch import Tensor

from bitwright.calibrate.library import VALIDATION_LENGTH, VALIDATION_WINDOWS
from bitwright.calibrate.passages import spread
from bitwright.calibrate.windows import Windows
from bitwright.measure.held_out import NO_VALIDATION, ValidationShape
from bitwright.model.weights.inventory import Inventory
from bitwright.recipe import current_recipe


def gradient_tokens(inventory: Inventory, tokens: int) -> int:
    """Return about how many tokens get gradients, for so many of calibration. Validation's are among them."""
    if inventory.readout:
        return tokens
    recipe = current_recipe()
    return min(tokens, max(int(recipe.gradient_share * tokens), recipe.min_gradient_tokens))


def validation_shape(tokens: int) -> ValidationShape:
    """Return the most validation windows that go with so many calibration tokens, which is none for very few."""
    recipe = current_recipe()
    length = min(VALIDATION_LENGTH, int(recipe.validation_share * tokens) // VALIDATION_WINDOWS)
    shape = ValidationShape(VALIDATION_WINDOWS, length)
    return shape if shape.tokens >= recipe.min_validation_tokens else NO_VALIDATION


def with_own_kind(windows: Windows, validation: Tensor) -> tuple[Windows, Tensor]:
    """Swap every other validation window for the start of a calibration window, and return both sets.

    The user's own kind of text then has half the say in validation, and no token of either set is lost.
    """
    swapped = validation[::2]
    length = validation.shape[1]
    if windows.images or len(windows.calibration) < len(swapped):
        return windows, validation
    chosen = spread(len(windows.calibration), len(swapped))
    calibration = windows.calibration.clone()
    mixed = validation.clone()
    mixed[::2] = calibration[chosen, :length]
    calibration[chosen, :length] = swapped
    return Windows(calibration), mixed


def sampled_first(inventory: Inventory, windows: Windows, validation_tokens: int = 0) -> tuple[Windows, int]:
    """Return the windows with the sampled ones first, and the count of those. They come from all over the text."""
    count, length = windows.calibration.shape
    if inventory.readout:
        return windows, count
    wanted = max(1, gradient_tokens(inventory, count * length) - validation_tokens)
    sampled = spread(count, -(-wanted // length))
    order = sampled + sorted(set(range(count)).difference(sampled))
    images = tuple(windows.images[index] for index in order) if windows.images else ()
    return Windows(windows.calibration[order], images=images), len(sampled)
