"""What a run needs, from the headers alone."""

import time
from collections import defaultdict

import torch

from bitwright.measure.measurements import hessian_bytes, keeps_hessians
from bitwright.measure.metrics import BATCH_ELEMENTS
from bitwright.measure.statistics import row_tiles
from bitwright.model.experts import CHUNK_TOKENS
from bitwright.model.inventory import Inventory
from bitwright.model.weight import Weight

#: A run takes about this many times as long as its matmuls alone would at the device's peak rate.
OVERHEAD = 2.0

_BASE_BYTES = 750_000_000  # Python, torch, Transformers and the compiled kernels
_LOGIT_BYTES, _LOGIT_BYTES_PER_ROW = 500_000_000, 12_000
_SOLVER_COPIES, _HESSIAN_COPIES = 20, 12
_REGRESSION_COPIES = 8
_BLOCK = 128  # triangles are computed in blocks, which overhang the diagonal
_PROBE = 2048


def memory_bytes(inventory: Inventory, tokens: int) -> int:
    """The peak of a run with so many calibration tokens; with none, of one at quick effort."""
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
    blocks = 0
    for layer, weights in _blocks(inventory).items():
        kept = hessian_bytes(inventory, layer, experts=True) if keeps_hessians(inventory, layer) else 0
        sums = 3 * hessian_bytes(inventory, layer, experts=False) + 2 * kept
        routed = inventory.graph.experts.get(layer)
        copies = 2 if not routed else 4 if routed.gain else 6
        blocks = max(blocks, copies * state + sums + _block_bytes(weights, min(tokens, CHUNK_TOKENS), 3))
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


def comparison_bytes(inventory: Inventory, tokens: int) -> int:
    """The peak of a comparison on so many tokens."""
    blocks = max(_block_bytes(weights, min(tokens, CHUNK_TOKENS), 1) for weights in _blocks(inventory).values())
    tables = 8 * inventory.vocabulary * inventory.hidden + _logit_bytes(inventory)
    return _BASE_BYTES + 20 * tokens * inventory.graph.state_width + max(blocks, tables)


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


def _block_bytes(weights: list[Weight], tokens: int, copies: int) -> int:
    """A block's own weights, a few of its experts, and so many copies of one chunk's activations."""
    held = sum(
        3 * max(w.parameters // w.matrices, min(w.parameters, BATCH_ELEMENTS)) if w.stacked else w.parameters
        for w in weights
    )
    return 4 * (held + copies * tokens * sum(sum(weight.shape[-2:]) for weight in weights if weight.quantizable))
