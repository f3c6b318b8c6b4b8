"""The largest tensor that a block makes on its way, such as attention scores or the states of a scan."""

import json
from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

from torch.overrides import TorchFunctionMode

from bitwright.model.graph.meta_model import architecture_json
from bitwright.model.graph.provenance import leaves
from bitwright.model.graph.trace import graph_of, run_without_weights, traceable_model
from bitwright.model.weights.inventory import Inventory

_SHORT = 256  # So many tokens are a whole number of the chunks that scans work in.


def largest_temporary(inventory: Inventory, length: int) -> int:
    """Return the bytes of a block's largest temporary tensor, for one window of `length` tokens.

    Each operation's result grows with the tokens, and perhaps with their pairs: size = a n + b n². Two short windows
    are run without weights to find a and b.
    """
    architecture = architecture_json(inventory.config)
    short = inventory.longest(2 * _SHORT) // 2
    once = _sizes(architecture, short)
    twice = _sizes(architecture, 2 * short)
    n = length / short
    largest = 0.0
    for key, size in once.items():
        if twice.get(key, 0) > size:
            b = max(0, twice[key] / 2 - size)
            a = max(0, size - b)
            largest = max(largest, a * n + b * n**2)
    return int(largest)


class _Sizes(TorchFunctionMode):
    """Notes the largest result of each kind of operation within each block."""

    def __init__(self) -> None:
        super().__init__()
        self.layer: int | None = None
        #: By block, operation and rank.
        self.largest: dict[tuple[int, str, int], int] = defaultdict(int)

    def __torch_function__(self, func: Callable[..., Any], _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        for tensor in leaves(result):
            if self.layer is not None and 0 not in tensor.stride():
                key = self.layer, func.__name__, tensor.dim()
                self.largest[key] = max(self.largest[key], tensor.nbytes)
        return result

    def enter(self, layer: int | None, *_: Any) -> None:
        self.layer = layer


@lru_cache(maxsize=4)
def _sizes(architecture: str, tokens: int) -> dict[tuple[int, str, int], int]:
    config = json.loads(architecture)
    sizes = _Sizes()
    model = traceable_model(config)
    for layer, block in enumerate(model.get_submodule(graph_of(config).blocks)):
        block.register_forward_pre_hook(partial(sizes.enter, layer))
        block.register_forward_hook(partial(sizes.enter, None))
    run_without_weights(model, tokens, sizes, use_cache=False)
    return sizes.largest
