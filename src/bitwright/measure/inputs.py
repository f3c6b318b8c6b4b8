"""What a matrix reads, in brief, and from that the scale and the noise of rounding it.

A token's error counts relative to its size: the few tokens with huge activations have gradients as much smaller.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from bitwright.codecs.activations import Activations

SAMPLE = 128

_OCTAVES = 8  # of clipping that are tried
_AS_GOOD = 1.01  # room for larger values on other text is worth this much loss
_STATIC_RANGE = 2.0**-14, 2.0**14  # the powers of two that float16 holds, as runtimes may store them so


class Inputs(NamedTuple):
    #: Some tokens [count, channels].
    sample: Tensor
    #: Of each channel: its greatest magnitude, and its mean share of a token's squared size.
    largest: Tensor
    squares: Tensor

    def divided(self, scales: Tensor | None) -> "Inputs":
        return self if scales is None else Inputs(self.sample / scales, self.largest / scales, self.squares / scales**2)

    def calibrated(self, rounding: Activations, headroom: int) -> Activations:
        """With the scale that loses least, on the sample and on one token that has every channel's extreme.

        Scales are powers of two, from some that clip to those that leave `headroom` octaves unused. Most of them lose
        the same, and the roomiest of those is taken.
        """
        if not rounding.is_calibrated:
            return rounding
        x, largest = torch.cat([self.sample, self.largest[None]]), self.largest.max()
        if not largest > 0:
            return replace(rounding, scale=torch.ones(1))
        # A scale for twice the largest value, rounded either way to a power of two, still holds that value.
        octaves = torch.arange(headroom + 0.5, -_OCTAVES, -1)
        scales = rounding.scale_for(largest * octaves.exp2()).log2().round().exp2()
        scales = scales.clamp(*_STATIC_RANGE) if rounding.scales == "static" else scales
        tried, weights = [replace(rounding, scale=scale.clone()) for scale in scales.split(1)], _token_weights(x)
        losses = [float((own(x) - x).square_().sum(1) @ weights) for own in tried]
        return next(own for own, loss in zip(tried, losses, strict=True) if loss <= _AS_GOOD * min(losses))

    def noise(self, rounding: Activations, scales: Tensor | None) -> Tensor:
        """Each channel's squared error over a token's squared size, if the channels are rounded divided by `scales`."""
        x = self.divided(scales).sample
        errors = (self.divided(scales).calibrated(rounding, 0)(x) - x) * (1 if scales is None else scales)
        return _token_weights(self.sample) @ errors.square_() / max(1, len(x))


class Observer:
    """A tap that keeps every so many of about `tokens`, and changes nothing."""

    def __init__(self, tokens: int) -> None:
        self._step, self._seen = tokens // SAMPLE | 1, 0  # odd, so as not to land on the start of every window
        self._sample: list[Tensor] = []
        self._largest, self._squares = torch.zeros(()), torch.zeros(())

    def __call__(self, x: Tensor, _expert: int | None = None) -> Tensor:
        tokens = x.flatten(0, -2)
        self._sample.append(tokens[(self._step // 2 - self._seen) % self._step :: self._step].to("cpu", copy=True))
        self._largest = self._largest.maximum(tokens.abs().amax(0).cpu())
        self._squares = self._squares + (_token_weights(tokens) @ tokens.square()).cpu()
        self._seen += len(tokens)
        return x

    def cached(self, x: Tensor) -> Tensor:
        """For keys or values [windows, heads, length, width]."""
        self(x.transpose(1, 2).flatten(2))
        return x

    def inputs(self) -> Inputs | None:
        return Inputs(torch.cat(self._sample), self._largest, self._squares / self._seen) if self._seen else None


def _token_weights(x: Tensor) -> Tensor:
    return x.square().sum(1).reciprocal().nan_to_num_(0.0, 0.0, 0.0)
