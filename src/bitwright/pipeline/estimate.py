"""What a run needs, from the headers alone."""

import time
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from bitwright.backend.device import CPU, Backend, BatchSizes
from bitwright.backend.resources import PROCESS_BYTES, Resources
from bitwright.calibrate.windows import WINDOW
from bitwright.measure.inputs import SAMPLE
from bitwright.measure.measurements import activation_bytes, hessian_bytes, keeps_hessians
from bitwright.measure.metrics import expert_runs
from bitwright.measure.statistics import row_tiles
from bitwright.model.graph.cache import cache_layers
from bitwright.model.graph.roles import TOWERS
from bitwright.model.run.attention import LONGEST, SCORES
from bitwright.model.run.temporaries import largest_temporary
from bitwright.model.weights.inventory import Inventory
from bitwright.model.weights.weight import Weight
from bitwright.round.bundles import FULL_ROWS, most_together, rows_at_once
from bitwright.round.distillation import step_tokens
from bitwright.store.header import DTYPE_BITS

#: The passes take about this many times as long as their matmuls alone would at the device's peak rate.
OVERHEAD = 1.5

#: For a weight on one core, and for a column of a launch on an H100, as measured.
_KERNEL_SECONDS, _WARP_SECONDS = 60e-9, 35e-6
_SCHEMES = 3  # about so many fall to one matrix over the layers, and only those of one scheme share a launch
_READS, _READ_RATE = 7, 2e9
_PRICE_BYTES = 768
_FILE_BYTES, _MATRIX_BYTES = 4096, 1024  # a file's header and last block; a matrix's names and figures

_BYTES_PER_LOGIT = 62
_CODE_BYTES = 3  # for a weight: its code in a piece, in the joined matrix, and packed
_CONVERTED_BYTES = 6  # for a weight that is rotated or merged as it is loaded: as stored, and in float32
_CONVERSION_COPIES = 5  # of a block's matrix in float32, while it is rotated or merged, and kept for its next rows
_READING_BYTES = 64 * 28  # for a token: the characters that it is chosen from, each as text and as ids
_UNTRIMMED_BYTES = 250_000_000  # freed hidden states stay in the heap until the process has grown by about this
_RANGE_BYTES = 256  # for a matrix's largest inputs, or the header of a block's file of them
_SOLVER_COPIES, _HESSIAN_COPIES = 20, 12
_REGRESSION_COPIES = 8
_TEMPORARIES = 4  # tensors as large as a block's largest that are alive together
_MASK_COPIES = 4  # bytes for each pair of positions, while a sliding window's mask is made
_FIGURE_BYTES = 64  # kept for each token and artifact
_SCORED_BYTES = 48  # for each token: its id and kind, and the copies of its figures while they are summed up
_BOOTSTRAP_BYTES = 1700  # for each window: its weights in a round of the interval's draws
_BATCH_SHARE = 3  # more windows at once may take one part in so many of the memory that is left
_BLOCK = 128  # triangles are computed in blocks, which overhang the diagonal
_PROBE = 2048
_SMALL = BatchSizes()


def memory_bytes(
    inventory: Inventory,
    tokens: int,
    batches: BatchSizes = _SMALL,
    *,
    traced: bool = False,
    converted: bool = False,
    prices_ahead: bool = False,
) -> int:
    """The peak of a run with so many calibration tokens; with none, of one at quick effort.

    `traced` takes a few seconds to count what the model's own code makes within a block. `converted` weights are
    rotated or merged with an adapter as they are loaded. A job that `prices_ahead` does so during the backward pass.
    """
    state, input_groups = (
        4 * tokens * inventory.graph.state_width,
        [input_group[0] for input_group in inventory.input_groups().values()],
    )
    table = 4 * inventory.vocabulary * inventory.hidden
    rounding = max(
        4 * _SOLVER_COPIES * min(batches.elements, first.parameters)
        + (
            4
            * _HESSIAN_COPIES
            * min(max(batches.elements, first.shape[-1] ** 2), first.matrices * first.shape[-1] ** 2)
            if tokens
            else 0
        )
        + (_CODE_BYTES + (_CONVERTED_BYTES if converted else max(2, DTYPE_BITS[first.dtype] // 8)))
        * first.parameters
        // first.matrices
        + 2 * state * first.stacked
        for first in input_groups
    )
    if not tokens:
        return PROCESS_BYTES + rounding
    blocks, chunk, length = 0, min(tokens, batches.tokens), inventory.longest(min(tokens, WINDOW))
    temporary = _temporary_bytes(inventory, chunk // length, length) if traced else 0
    for layer, weights in _blocks(inventory).items():
        kept = hessian_bytes(inventory, layer, experts=True) if keeps_hessians(inventory, layer) else 0
        sums = 3 * hessian_bytes(inventory, layer, experts=False) + 2 * kept
        routed = inventory.graph.experts.get(layer)
        copies = 2 if not routed else 4 if routed.gain else 6
        blocks = max(blocks, copies * state + sums + _block_bytes(weights, batches, chunk, 3, 2 * temporary))
    rounding += state if prices_ahead else 0
    head = 2 * state + table + _logit_bytes(inventory, batches)
    return PROCESS_BYTES + min(state, _UNTRIMMED_BYTES) + max(rounding, blocks, head, _READING_BYTES * tokens)


def conversion_bytes(inventory: Inventory) -> int:
    """Return what rotating a block's largest matrix, or merging an adapter into it, adds to any stage's peak."""
    largest = max(w.parameters // w.matrices for weights in _blocks(inventory).values() for w in weights)
    return 4 * _CONVERSION_COPIES * largest


def correction_bytes(inventory: Inventory, tokens: int, batches: BatchSizes, standard: int) -> int:
    """The peak while blocks make up for each other: a second copy of a block, and the two streams and their errors.

    `standard` is what `memory_bytes` gives for the same tokens.
    """
    state, chunk = 4 * tokens * inventory.graph.state_width, min(tokens, batches.tokens)
    blocks = max(2 * _block_bytes(weights, batches, chunk, 1) for weights in _blocks(inventory).values())
    shapes = [weight.shape[-2:] for weight in inventory.weights.values() if weight.writer]
    fit = max(4 * (_REGRESSION_COPIES * columns * (columns + rows)) for rows, columns in shapes)
    return max(PROCESS_BYTES + min(state, _UNTRIMMED_BYTES) + 4 * state + blocks + fit, standard + state)


def distillation_bytes(inventory: Inventory, tokens: int) -> int:
    """The rounded model in 16 bits, what Adam keeps for its scales, the source's head, and one step's activations."""
    step, language = step_tokens(inventory), [w for w in inventory.weights.values() if w.role not in TOWERS]
    widths = sum(sum(w.shape[-2:]) * (inventory.top_k if w.stacked else 1) for w in language if w.writer)
    held = sum(w.parameters * (3 if w.quantizable else 4) for w in language) + 4 * tokens * inventory.hidden
    return PROCESS_BYTES + held + 6 * step * widths + (16 * inventory.hidden + 24 * step) * inventory.vocabulary


def correction_disk_bytes(inventory: Inventory, tokens: int) -> int:
    """The two streams, twice, and the values and shifts of the tables and of one block."""
    block = max(sum(weight.parameters for weight in weights) for weights in _blocks(inventory).values())
    return 16 * tokens * inventory.graph.state_width + 4 * (block + inventory.vocabulary * inventory.hidden)


def comparison_bytes(
    inventory: Inventory, windows: int, length: int, batches: BatchSizes = _SMALL, *, traced: bool = False
) -> int:
    """The peak while so many windows are compared together. A mixture of experts runs each twice."""
    runs, graph = 2 if inventory.graph.experts else 1, inventory.graph
    together = min(runs * windows, max(1, batches.tokens // length))
    temporary = _temporary_bytes(inventory, together, length) if traced else 0
    blocks = max(
        _block_bytes(weights, batches, together * length, 1, temporary) for weights in _blocks(inventory).values()
    )
    tables = 8 * inventory.vocabulary * inventory.hidden + _logit_bytes(inventory, batches)
    token = (4 + 16 * runs) * graph.state_width + 24 * len(graph.experts) * inventory.top_k
    masks = 0
    if length > LONGEST:
        blocks += 4 * _TEMPORARIES * SCORES
        masks = _MASK_COPIES * length**2 * any(0 < (layer.window or 0) <= length for layer in cache_layers(inventory))
    return PROCESS_BYTES + windows * length * token + masks + max(blocks, tables)


def comparison_peak(
    inventory: Inventory, shape: tuple[int, int], together: int, artifacts: int, resources: Resources
) -> int:
    """Return the peak of comparing artifacts on windows of this shape, of which so many are run together."""
    count, length = shape
    traced = resources.max_memory is not None or length > LONGEST
    figures = count * (_BOOTSTRAP_BYTES + length * (_SCORED_BYTES + _FIGURE_BYTES * artifacts))
    return figures + comparison_bytes(inventory, together, length, resources.backend.batches, traced=traced)


def comparison_batch(inventory: Inventory, windows: Tensor, artifacts: int, resources: Resources) -> tuple[int, int]:
    """How many windows to compare together, and the peak then. Each batch reads the weights again."""
    count, length = windows.shape

    def peak(together: int) -> int:
        return comparison_peak(inventory, (count, length), together, artifacts, resources)

    room = peak(1) + (resources.memory - peak(1)) // _BATCH_SHARE
    together = max(1, bisect_right(range(1, count + 1), room, key=peak))
    return together, peak(together)


class Disk(NamedTuple):
    peak: int
    kept: int


def disk_bytes(inventory: Inventory, tokens: int, dtype: torch.dtype, *, low_disk: bool = False) -> Disk:
    """What measuring puts in the work folder. A block's statistics replace its saved input."""
    state, rows = 4 * tokens * inventory.graph.state_width, defaultdict[int | None, int](int)
    for weight in (weight for weight in inventory.weights.values() if weight.quantizable):
        rows[weight.layer] += 4 * weight.parameters // weight.shape[-1] + 2 * _FILE_BYTES
    kept = peak = 2 * (hessian_bytes(inventory, None, experts=False) + rows[None])
    largest = 0
    for layer in range(inventory.layers):
        own, saved = hessian_bytes(inventory, layer, experts=False) + rows[layer], state // 4 * dtype.itemsize
        if routed := inventory.graph.experts.get(layer):
            instead = activation_bytes(inventory, layer, tokens, dtype)
            keeps = keeps_hessians(inventory, layer, instead if low_disk else None)
            own += (hessian_bytes(inventory, layer, experts=True) if keeps else instead) + 2 * routed.hidden**2
            saved += tokens * (routed.hidden * (dtype.itemsize + (0 if routed.gain else 4)) + 12 * routed.top_k)
        kept, peak, largest = kept + own, peak + max(own, saved), max(largest, min(own, saved))
    return Disk(peak + 2 * largest + 4 * state, kept)


def rounded_bytes(inventory: Inventory, nbytes: int) -> int:
    """What an output of `nbytes` takes while it waits in pieces."""
    return nbytes + sum(_FILE_BYTES + _MATRIX_BYTES * w.matrices for w in inventory.weights.values() if w.roundable)


def small_bytes(inventory: Inventory) -> int:
    """Return the bytes of the prices, and of the activations' ranges on text and on random tokens."""
    weights = [weight for weight in inventory.weights.values() if weight.quantizable]
    ranges = _RANGE_BYTES * (len(weights) + inventory.layers + 1)
    return sum(_PRICE_BYTES * weight.matrices for weight in weights) + 2 * ranges


def tower_bytes(weights: Iterable[Weight]) -> int:
    """Return the bytes of the saved statistics of these linears of a tower."""
    return sum(2 * (weight.shape[-1] + 1) ** 2 + 4 * weight.shape[0] + _FILE_BYTES for weight in weights)


def observed_bytes(inventory: Inventory, tokens: int = 0, *, caches: bool = True) -> int:
    """Return the bytes of a sample of what each matrix reads and, at most as much again, of what the `caches` hold.

    Every n-th token is kept, for an odd n. That is up to twice SAMPLE where n is 1, and a third more than it otherwise.
    """
    sampled = 2 * SAMPLE if tokens < 4 * SAMPLE else 4 * SAMPLE // 3
    input_groups = (input_group[0] for input_group in inventory.input_groups().values())
    return (1 + caches) * sum(4 * (sampled + 4) * weight.shape[-1] + _MATRIX_BYTES for weight in input_groups)


def block_bytes(inventory: Inventory, source_bytes: int) -> int:
    """About those of the source's largest block."""
    largest = max(sum(weight.parameters for weight in weights) for weights in _blocks(inventory).values())
    return -(-source_bytes * largest // inventory.parameters)


def seconds(inventory: Inventory, tokens: int, backend: Backend, source_bytes: int) -> float:
    """The matmuls at this device's rates, the kernel, and reading the source."""
    (measuring, solving), exact = operations(inventory, tokens), matmul_rate(backend.at(torch.float32))
    matmuls = measuring / (exact if backend.precision.exact else matmul_rate(backend)) + solving / exact
    weights = [weight for weight in inventory.weights.values() if weight.quantizable]
    if backend.device != CPU and backend.has_kernel:
        kernel = _WARP_SECONDS * launched_columns(inventory, backend.batches)
    else:
        kernel = _KERNEL_SECONDS * sum(weight.parameters for weight in weights) / torch.get_num_threads()
    return OVERHEAD * matmuls + kernel + _READS * source_bytes / _READ_RATE


def launched_columns(inventory: Inventory, batches: BatchSizes) -> float:
    """How many a GPU's kernel walks along, one after another. Until it is full, more rows take no more time."""

    def rows(weight: Weight) -> int:
        alike = min(most_together([weight], batches.room), -(-inventory.layers // _SCHEMES))
        return rows_at_once(weight) * (expert_runs(weight, batches.elements)[0].stop if weight.stacked else alike)

    return sum(w.parameters / min(FULL_ROWS, rows(w)) for w in inventory.weights.values() if w.quantizable)


def operations(inventory: Inventory, tokens: int) -> tuple[int, int]:
    """The floating-point operations in the matmuls of measuring, and in those of pricing and rounding."""
    measuring = solving = 0
    for input_group in inventory.input_groups().values():
        first, rows = input_group[0], sum(weight.shape[-2] for weight in input_group)
        columns, seen = first.shape[-1], tokens * (inventory.top_k if first.stacked else 1)
        product, hessian = 2 * seen * rows * columns, seen * columns * (columns + _BLOCK)
        solving += first.matrices * (2 * columns**3 // 3 + 5 * rows * columns**2)
        solving += first.matrices * columns * sum(size**2 for size in row_tiles(first))
        measuring += sum(tokens * size * (size + _BLOCK) for size in row_tiles(first))
        if first.layer is None or first.is_table:
            measuring += hessian + (2 * product if inventory.tied or first.name == inventory.graph.head else 0)
        elif not first.stacked:
            is_last_op = any(
                inventory.graph.linears[name].is_last_op for name in first.fills if name in inventory.graph.linears
            )
            measuring += (2 if is_last_op else 3) * product + hessian
        else:
            measuring += product * (2 if first.writes_residual else 3)
            if keeps_hessians(inventory, first.layer):
                measuring += hessian
            else:
                solving += 2 * (hessian + product)
    return measuring, solving


def matmul_rate(backend: Backend) -> float:
    """Operations per second, at its precision."""
    size = _PROBE if backend.device == CPU else 2 * _PROBE
    x, best = backend.precision.operand(torch.ones(size, size, device=backend.device)), float("inf")
    for _ in range(4):
        start = time.perf_counter()
        (x @ x)[0, 0].item()
        best = min(best, time.perf_counter() - start)
    return 2 * size**3 / best


def _logit_bytes(inventory: Inventory, batches: BatchSizes) -> int:
    return min(_BYTES_PER_LOGIT * batches.logits, 6 * batches.tokens * inventory.vocabulary)


def _blocks(inventory: Inventory) -> dict[int, list[Weight]]:
    blocks = defaultdict(list)
    for weight in inventory.weights.values():
        if weight.layer is not None and not weight.is_table:
            blocks[weight.layer].append(weight)
    return blocks


def _temporary_bytes(inventory: Inventory, windows: int, length: int) -> int:
    return _TEMPORARIES * windows * largest_temporary(inventory, length)


def _block_bytes(weights: list[Weight], batches: BatchSizes, tokens: int, copies: int, temporary: int = 0) -> int:
    """A block's own weights, a few of its experts, and so many copies of one chunk's activations."""
    held = sum(
        3 * max(w.parameters // w.matrices, min(w.parameters, batches.elements)) if w.stacked else w.parameters
        for w in weights
    )
    width = sum(sum(weight.shape[-2:]) for weight in weights if weight.quantizable)
    return 4 * held + max(4 * copies * tokens * width, temporary)
