"""A summary of what a matrix reads, and from that the scale and the noise of rounding those activations.

A token's error counts relative to its size, since the few tokens with huge activations have gradients as much smaller.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from bitwright.codecs.activations import Activations

#: An observer keeps about this many tokens.
SAMPLE = 128

#: Scales are tried that clip the largest value by up to this many octaves.
_CLIPPED_OCTAVES = 8
#: Room for larger values on other text is worth this factor in loss.
_AS_GOOD = 1.01
#: Runtimes may store a static scale in float16, which holds the powers of two in this range.
_STATIC_RANGE = 2.0**-14, 2.0**14


class Inputs(NamedTuple):
    """What was seen of one matrix's inputs. The fields' names are those of the saved tensors."""

    #: [count, channels]: some of the tokens.
    sample: Tensor
    #: [channels]: each channel's greatest magnitude.
    largest: Tensor
    #: [channels]: each channel's mean share of a token's squared size.
    squares: Tensor

    def divided(self, scales: Tensor | None) -> "Inputs":
        """Return the inputs as they are after smoothing has divided each channel by its scale."""
        if scales is None:
            return self
        return Inputs(self.sample / scales, self.largest / scales, self.squares / scales**2)

    def calibrated(self, rounding: Activations, headroom: int) -> Activations:
        """Return `rounding` with the scale that loses least on the sample and on a token with every channel's extreme.

        Scales are powers of two, from some that clip to those that leave `headroom` octaves unused. Most of them lose
        the same, and the roomiest of those is taken.
        """
        if not rounding.is_calibrated:
            return rounding
        largest = self.largest.max()
        if not largest > 0:
            return replace(rounding, scale=torch.ones(1))
        # A scale for twice the largest value, rounded either way to a power of two, still holds that value.
        octaves = torch.arange(headroom + 0.5, -_CLIPPED_OCTAVES, -1)
        scales = rounding.scale_for(largest * octaves.exp2()).log2().round().exp2()
        if rounding.scales == "static":
            scales = scales.clamp(*_STATIC_RANGE)
        candidates = [replace(rounding, scale=scale.clone()) for scale in scales.split(1)]

        x = torch.cat([self.sample, self.largest[None]])
        token_weights = _token_weights(x)
        losses = [float((candidate(x) - x).square_().sum(1) @ token_weights) for candidate in candidates]
        good_enough = _AS_GOOD * min(losses)
        return next(candidate for candidate, loss in zip(candidates, losses, strict=True) if loss <= good_enough)

    def noise(self, rounding: Activations, scales: Tensor | None) -> Tensor:
        """Return each channel's squared rounding error, as a share of a token's squared size.

        The channels are rounded after they are divided by the smoothing `scales`, if there are any.
        """
        smoothed = self.divided(scales)
        x = smoothed.sample
        errors = smoothed.calibrated(rounding, headroom=0)(x) - x
        if scales is not None:
            errors = errors * scales
        return _token_weights(self.sample) @ errors.square_() / max(1, len(x))


class Observer:
    """A hook that summarizes the activations that pass through it, and changes nothing."""

    def __init__(self, tokens: int) -> None:
        """Expect about so many tokens, of which every n-th is kept."""
        # The step is odd, so as not to land on the start of every window.
        self._step = (tokens // SAMPLE) | 1
        self._seen = 0
        self._sample: list[Tensor] = []
        self._largest = torch.zeros(())
        self._squares = torch.zeros(())

    def __call__(self, x: Tensor, _expert: int | None = None) -> Tensor:
        """Note activations [..., channels], and return them."""
        tokens = x.flatten(0, -2)
        first = (self._step // 2 - self._seen) % self._step
        self._sample.append(tokens[first :: self._step].to("cpu", copy=True))
        self._largest = self._largest.maximum(tokens.abs().amax(0).cpu())
        self._squares = self._squares + (_token_weights(tokens) @ tokens.square()).cpu()
        self._seen += len(tokens)
        return x

    def cached(self, x: Tensor) -> Tensor:
        """Note keys or values [windows, heads, length, width], and return them."""
        self(x.transpose(1, 2).flatten(2))
        return x

    def inputs(self) -> Inputs | None:
        """Return the summary, or None if no token was seen."""
        if not self._seen:
            return None
        return Inputs(torch.cat(self._sample), self._largest, self._squares / self._seen)


def _token_weights(x: Tensor) -> Tensor:
    """Return 1 / |x|² for each token, or 0 for a token of zeros."""
    return x.square().sum(1).reciprocal().nan_to_num_(0.0, 0.0, 0.0)
