"""What a run needs, from the headers alone."""

import time
from bisect import bisect_right
from collections import defaultdict

import torch
from torch import Tensor

from bitwright.backend.resources import Resources
from bitwright.calibrate.windows import WINDOW
from bitwright.measure.measurements import hessian_bytes, keeps_hessians
from bitwright.measure.metrics import BATCH_ELEMENTS
from bitwright.measure.statistics import row_tiles
from bitwright.model.attention import LONGEST, SCORES
from bitwright.model.cache import cache_layers
from bitwright.model.experts import CHUNK_TOKENS
from bitwright.model.inventory import Inventory
from bitwright.model.temporaries import largest_temporary
from bitwright.model.weight import Weight

#: A run takes about this many times as long as its matmuls alone would at the device's peak rate.
OVERHEAD = 2.0

_BASE_BYTES = 750_000_000  # Python, torch, Transformers and the compiled kernels
_LOGIT_BYTES, _LOGIT_BYTES_PER_ROW = 500_000_000, 12_000
_SOLVER_COPIES, _HESSIAN_COPIES = 20, 12
_REGRESSION_COPIES = 8
_TEMPORARIES = 4  # tensors as large as a block's largest that are alive together
_MASK_COPIES = 4  # bytes for each pair of positions, while a sliding window's mask is made
_FIGURE_BYTES = 64  # kept for each token and artifact
_BATCH_SHARE = 3  # more windows at once may take one part in so many of the memory that is left
_BLOCK = 128  # triangles are computed in blocks, which overhang the diagonal
_PROBE = 2048


def memory_bytes(inventory: Inventory, tokens: int, *, traced: bool = False) -> int:
    """The peak of a run with so many calibration tokens; with none, of one at quick effort.

    `traced` takes a few seconds to count what the model's own code makes within a block.
    """
    state, sites = 4 * tokens * inventory.graph.state_width, [site[0] for site in inventory.sites().values()]
    table = 4 * inventory.vocabulary * inventory.hidden
    rounding = max(
        4 * _SOLVER_COPIES * min(BATCH_ELEMENTS, first.parameters)
        + (
            4 * _HESSIAN_COPIES * min(max(BATCH_ELEMENTS, first.shape[-1] ** 2), first.matrices * first.shape[-1] ** 2)
            if tokens
            else 0
        )
        + 5 * first.parameters // first.matrices
        + 2 * state * first.stacked
        for first in sites
    )
    if not tokens:
        return _BASE_BYTES + rounding
    blocks, chunk, length = 0, min(tokens, CHUNK_TOKENS), inventory.longest(min(tokens, WINDOW))
    temporary = _temporary_bytes(inventory, chunk // length, length) if traced else 0
    for layer, weights in _blocks(inventory).items():
        kept = hessian_bytes(inventory, layer, experts=True) if keeps_hessians(inventory, layer) else 0
        sums = 3 * hessian_bytes(inventory, layer, experts=False) + 2 * kept
        routed = inventory.graph.experts.get(layer)
        copies = 2 if not routed else 4 if routed.gain else 6
        blocks = max(blocks, copies * state + sums + _block_bytes(weights, chunk, 3, 2 * temporary))
    return _BASE_BYTES + max(rounding, blocks, 2 * state + table + _logit_bytes(inventory))


def correction_bytes(inventory: Inventory, tokens: int) -> int:
    """The peak while blocks make up for each other: a second copy of a block, and the two streams and their errors."""
    state, chunk = 4 * tokens * inventory.graph.state_width, min(tokens, CHUNK_TOKENS)
    blocks = max(2 * _block_bytes(weights, chunk, 1) for weights in _blocks(inventory).values())
    shapes = [weight.shape[-2:] for weight in inventory.weights.values() if weight.writer]
    fit = max(4 * (_REGRESSION_COPIES * columns * (columns + rows)) for rows, columns in shapes)
    return max(_BASE_BYTES + 4 * state + blocks + fit, memory_bytes(inventory, tokens) + state)


def correction_disk_bytes(inventory: Inventory, tokens: int) -> int:
    """The two streams, twice, and the values and shifts of the tables and of one block."""
    block = max(sum(weight.parameters for weight in weights) for weights in _blocks(inventory).values())
    return 16 * tokens * inventory.graph.state_width + 4 * (block + inventory.vocabulary * inventory.hidden)


def comparison_bytes(inventory: Inventory, windows: int, length: int, *, traced: bool = False) -> int:
    """The peak while so many windows are compared together. A mixture of experts runs each twice."""
    runs, graph = 2 if inventory.graph.experts else 1, inventory.graph
    together = min(runs * windows, max(1, CHUNK_TOKENS // length))
    temporary = _temporary_bytes(inventory, together, length) if traced else 0
    blocks = max(_block_bytes(weights, together * length, 1, temporary) for weights in _blocks(inventory).values())
    tables = 8 * inventory.vocabulary * inventory.hidden + _logit_bytes(inventory)
    token = (4 + 16 * runs) * graph.state_width + 24 * len(graph.experts) * inventory.top_k
    masks = 0
    if length > LONGEST:
        blocks += 4 * _TEMPORARIES * SCORES
        masks = _MASK_COPIES * length**2 * any(0 < (layer.window or 0) <= length for layer in cache_layers(inventory))
    return _BASE_BYTES + windows * length * token + masks + max(blocks, tables)


def comparison_batch(inventory: Inventory, windows: Tensor, artifacts: int, resources: Resources) -> tuple[int, int]:
    """How many windows to compare together, and the peak then. Each batch reads the weights again."""
    count, length = windows.shape
    traced, figures = resources.max_memory is not None or length > LONGEST, _FIGURE_BYTES * artifacts * count * length

    def peak(together: int) -> int:
        return figures + comparison_bytes(inventory, together, length, traced=traced)

    room = peak(1) + (resources.memory - peak(1)) // _BATCH_SHARE
    together = max(1, bisect_right(range(1, count + 1), room, key=peak))
    return together, peak(together)


def disk_bytes(inventory: Inventory, tokens: int) -> int:
    """The most that measuring puts in the work folder. A block's statistics replace its saved input."""
    state, total = 4 * tokens * inventory.graph.state_width, hessian_bytes(inventory, None, experts=False)
    for layer in range(inventory.layers):
        experts = hessian_bytes(inventory, layer, experts=True)
        kept = hessian_bytes(inventory, layer, experts=False) + (
            experts if keeps_hessians(inventory, layer) else 2 * state
        )
        total += max(kept, state * (2 if experts else 1))
    return total + total // inventory.layers + 3 * state


def operations(inventory: Inventory, tokens: int) -> tuple[int, int]:
    """The floating-point operations in the matmuls of measuring, and in those of pricing and rounding."""
    measuring = solving = 0
    for site in inventory.sites().values():
        first, rows = site[0], sum(weight.shape[-2] for weight in site)
        columns, seen = first.shape[-1], tokens * (inventory.top_k if first.stacked else 1)
        product, hessian = 2 * seen * rows * columns, seen * columns * (columns + _BLOCK)
        solving += first.matrices * (2 * columns**3 // 3 + 5 * rows * columns**2)
        solving += first.matrices * columns * sum(size**2 for size in row_tiles(first))
        measuring += sum(tokens * size * (size + _BLOCK) for size in row_tiles(first))
        if first.layer is None or first.is_table:
            measuring += hessian + (2 * product if inventory.tied or first.name == inventory.graph.head else 0)
        elif not first.stacked:
            measuring += 3 * product + hessian
        else:
            measuring += product * (2 if first.writes else 3)
            if keeps_hessians(inventory, first.layer):
                measuring += hessian
            else:
                solving += 2 * (hessian + 6 * seen * first.shape[1] * columns)
    return measuring, solving


def matmul_rate(device: torch.device) -> float:
    """This device's float32 operations per second."""
    x, best = torch.ones(_PROBE, _PROBE, device=device), float("inf")
    for _ in range(4):
        start = time.perf_counter()
        (x @ x)[0, 0].item()
        best = min(best, time.perf_counter() - start)
    return 2 * _PROBE**3 / best


def _logit_bytes(inventory: Inventory) -> int:
    return min(_LOGIT_BYTES, _LOGIT_BYTES_PER_ROW * inventory.vocabulary)


def _blocks(inventory: Inventory) -> dict[int, list[Weight]]:
    blocks = defaultdict(list)
    for weight in inventory.weights.values():
        if weight.layer is not None and not weight.is_table:
            blocks[weight.layer].append(weight)
    return blocks


def _temporary_bytes(inventory: Inventory, windows: int, length: int) -> int:
    return _TEMPORARIES * windows * largest_temporary(inventory, length)


def _block_bytes(weights: list[Weight], tokens: int, copies: int, temporary: int = 0) -> int:
    """A block's own weights, a few of its experts, and so many copies of one chunk's activations."""
    held = sum(
        3 * max(w.parameters // w.matrices, min(w.parameters, BATCH_ELEMENTS)) if w.stacked else w.parameters
        for w in weights
    )
    width = sum(sum(weight.shape[-2:]) for weight in weights if weight.quantizable)
    return 4 * held + max(4 * copies * tokens * width, temporary)
