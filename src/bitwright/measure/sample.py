"""Which calibration windows get gradients.

A backward pass costs more than the forward pass and H together. What it gives needs few tokens: each matrix's
sensitivity, its rows' importance, G, and the weight of attention sinks. H needs many tokens, but hardly needs their
gradients. So only the sampled windows go backward, and the rest go forward only.
"""

from bitwright.calibrate.passages import spread
from bitwright.calibrate.windows import Windows
from bitwright.recipe import current_recipe


def gradient_tokens(tokens: int) -> int:
    """Return about how many of so many calibration tokens get gradients."""
    recipe = current_recipe()
    return min(tokens, max(int(recipe.gradient_share * tokens), recipe.min_gradient_tokens))


def sampled_first(windows: Windows) -> tuple[Windows, int]:
    """Return the windows with the sampled ones first, and the count of those. They come from all over the text."""
    count, length = windows.calibration.shape
    sampled = spread(count, -(-gradient_tokens(count * length) // length))
    order = sampled + sorted(set(range(count)).difference(sampled))
    images = tuple(windows.images[index] for index in order) if windows.images else ()
    return Windows(windows.calibration[order], images=images), len(sampled)
