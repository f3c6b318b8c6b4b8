"""The source under plain rounding: one width, and each weight to the nearest step between its group's extremes."""

from collections.abc import Mapping

from torch import Tensor

from bitwright.codecs.scheme import Scheme
from bitwright.model.weight import Weight
from bitwright.model.weights import Weights

_SCHEMES = [Scheme(bits, group) for bits in range(2, 9) for group in (128, 64, 32)]
_SLACK = 0.998  # a budget may end just above the size of a scheme


class PlainlyRounded(Weights):
    def __init__(self, source: Weights, replaced: Mapping[str, int]) -> None:
        """It takes the smallest scheme that gives these weights as many bytes as they have."""
        super().__init__(source.source, source.inventory, source.backend)
        weights, self._source, self._names = source.inventory.weights, source, set(replaced)
        sizes = {scheme: sum(_bytes(weights[name], scheme) for name in replaced) for scheme in _SCHEMES}
        enough = [scheme for scheme, size in sizes.items() if size >= _SLACK * sum(replaced.values())]
        #: None where even eight bits would be smaller.
        self.scheme = min(enough, key=sizes.__getitem__, default=None)
        self.more_bytes = sizes[self.scheme] - sum(replaced.values()) if self.scheme else 0

    def changes(self, weight: Weight) -> bool:
        return weight.name in self._names

    def load(self, weight: Weight, part: slice = slice(None)) -> Tensor:
        return self._rounded(weight, self._source.load(weight, part))

    def upload(self, weight: Weight, part: slice = slice(None)) -> Tensor:
        return self._rounded(weight, self._source.upload(weight, part))

    def _rounded(self, weight: Weight, values: Tensor) -> Tensor:
        if not self.scheme or weight.name not in self._names:
            return values
        groups = values.float().unflatten(-1, (-1, _group(weight, self.scheme)))
        low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
        steps = ((high - low) / (2**self.scheme.bits - 1)).clamp_min(1e-30)
        rounded: Tensor = (groups - low).div_(steps).round_().mul_(steps).add_(low).flatten(-2)
        return rounded


def _group(weight: Weight, scheme: Scheme) -> int:
    columns = weight.shape[-1]
    return next((group for group in (128, 64, 32) if group <= scheme.group and columns % group == 0), columns)


def _bytes(weight: Weight, scheme: Scheme) -> int:
    return weight.parameters * scheme.bits // 8 + 4 * weight.parameters // _group(weight, scheme)
