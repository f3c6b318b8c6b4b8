"""Estimate a run's memory and disk from the headers alone.

Sizes are in bytes, and a bare 4 is the size of a float32. `state` is the hidden state of all calibration tokens.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from bitwright.backend.device import BatchSizes
from bitwright.backend.resources import PROCESS_BYTES, Resources
from bitwright.calibrate.windows import LONG_WINDOW, WINDOW
from bitwright.measure.held_out import validated_groups, validated_matrices
from bitwright.measure.hessians import has_pooled_hessian, row_tiles
from bitwright.measure.inputs import SAMPLE
from bitwright.measure.measurements import activation_bytes, hessian_bytes, keeps_hessians, output_hessian_bytes
from bitwright.measure.sample import gradient_tokens, validation_shape
from bitwright.model.graph.cache import cache_layers
from bitwright.model.graph.roles import TOWERS
from bitwright.model.run.attention import LONGEST, SCORES
from bitwright.model.run.temporaries import largest_temporary
from bitwright.model.weights.inventory import Inventory
from bitwright.model.weights.weight import Weight
from bitwright.round.distillation import step_tokens
from bitwright.store.header import DTYPE_BITS

#: The saved prices of one matrix.
_PRICE_BYTES = 1024
#: The saved trials of one validated matrix.
_TRIAL_BYTES = 2048
#: A file's header and last block.
_FILE_BYTES = 4096
#: A matrix's names and figures.
_MATRIX_BYTES = 1024
#: A matrix's largest inputs, or the header of a block's file of them.
_RANGE_BYTES = 256

#: A held-out token's weight and window take as much as so many of its values.
_HELD_OUT_FIELDS = 8

_BYTES_PER_LOGIT = 62
#: A weight's code is held in a piece, in the joined matrix, and packed.
_CODE_BYTES = 3
#: A weight that is rotated or merged as it is loaded is held as stored, and in float32.
_CONVERTED_BYTES = 6
#: So many float32 copies of a block's matrix are held while it is rotated or merged, and kept for its next rows.
_CONVERSION_COPIES = 5
#: A calibration token is chosen from 64 characters, each held as text and as ids.
_READING_BYTES = 64 * 28
#: Freed hidden states stay in the heap until the process has grown by about this.
_UNTRIMMED_BYTES = 250_000_000
#: So many float32 copies are held of a batch of weights, of its Hessians, and of the sums of error correction.
_SOLVER_COPIES = 20
_HESSIAN_COPIES = 12
_REGRESSION_COPIES = 8
#: So many tensors as large as a block's largest are alive together.
_TEMPORARIES = 4
#: A pair of positions takes so many bytes while a sliding window's mask is made.
_MASK_COPIES = 4
#: A comparison keeps so many bytes for each token and artifact.
_FIGURE_BYTES = 64
#: A compared token has an id and a kind, and copies of its figures while they are summed up.
_SCORED_BYTES = 48
#: A compared window has its weights in a round of the interval's draws.
_BOOTSTRAP_BYTES = 1700
#: Comparing more windows at once may take one part in so many of the memory that is left.
_BATCH_SHARE = 3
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
    """Return the peak memory of a run with so many calibration tokens, or of one at quick effort if there are none.

    `traced` takes a few seconds to count what the model's own code makes within a block. `converted` weights are
    rotated or merged with an adapter as they are loaded. A job that `prices_ahead` does so during the backward pass.
    """
    state = _state_bytes(inventory, tokens + validation_shape(tokens).tokens)
    firsts = (input_group[0] for input_group in inventory.input_groups().values())
    rounding = max(_rounding_bytes(first, state, batches, converted) for first in firsts)
    if not tokens:
        return PROCESS_BYTES + rounding
    if prices_ahead:
        rounding += state
    measuring = _measuring_bytes(inventory, tokens, batches, traced)
    head = 2 * state + 4 * inventory.vocabulary * inventory.hidden + _logit_bytes(inventory, batches)
    reading = _READING_BYTES * tokens
    return PROCESS_BYTES + min(state, _UNTRIMMED_BYTES) + max(rounding, measuring, head, reading)


def _state_bytes(inventory: Inventory, tokens: int) -> int:
    return 4 * tokens * inventory.graph.state_width


def _rounding_bytes(weight: Weight, state: int, batches: BatchSizes, converted: bool) -> int:
    """Return the memory that rounding a weight takes. Without calibration, `state` is zero and there is no Hessian."""
    solver = 4 * _SOLVER_COPIES * min(batches.elements, weight.parameters)
    hessians = 0
    if state:
        one_hessian = weight.shape[-1] ** 2
        hessians = 4 * _HESSIAN_COPIES * min(max(batches.elements, one_hessian), weight.matrices * one_hessian)
    loaded = _CONVERTED_BYTES if converted else max(2, DTYPE_BITS[weight.dtype] // 8)
    matrix = (_CODE_BYTES + loaded) * weight.parameters // weight.matrices
    expert_activations = 2 * state if weight.stacked else 0
    return solver + hessians + matrix + expert_activations


def _measuring_bytes(inventory: Inventory, tokens: int, batches: BatchSizes, traced: bool) -> int:
    """Return the most that the passes take in any block: hidden states, the Hessians' sums, and the block itself."""
    state = _state_bytes(inventory, tokens + validation_shape(tokens).tokens)
    held_out = _held_out_bytes(inventory, tokens)
    chunk = min(tokens, batches.tokens)
    length = inventory.longest(min(tokens, WINDOW))
    temporary = _temporary_bytes(inventory, chunk // length, length) if traced else 0
    peak = 0
    for layer, weights in _blocks(inventory).items():
        expert_hessians = hessian_bytes(inventory, layer, experts=True) if keeps_hessians(inventory, layer) else 0
        sums = 3 * hessian_bytes(inventory, layer, experts=False) + 2 * expert_hessians + held_out[layer]
        routed = inventory.graph.experts.get(layer)
        states = 2
        if routed:
            states = 4 if routed.gain else 6
        peak = max(peak, states * state + sums + _block_bytes(weights, batches, chunk, 3, 2 * temporary))
    return peak


def _held_out_bytes(inventory: Inventory, tokens: int) -> dict[int | None, int]:
    """Return, by layer, the bytes of the validation tokens that its matrices keep beside their sums."""
    held_out = validation_shape(tokens).tokens
    nbytes: dict[int | None, int] = defaultdict(int)
    for name in validated_groups(inventory) if held_out else ():
        input_group = inventory.input_groups()[name]
        first = input_group[0]
        # The validated experts may be chosen twice as often as the average one.
        share = min(1, 2 * inventory.top_k / first.matrices) * len(validated_matrices(first.matrices))
        width = first.shape[-1] + sum(weight.shape[-2] for weight in input_group) + _HELD_OUT_FIELDS
        shared = sum(size + _HELD_OUT_FIELDS for size in row_tiles(first))
        if has_pooled_hessian(first):
            shared += first.shape[-1] + _HELD_OUT_FIELDS
        nbytes[first.layer] += int(2 * held_out * ((share if first.stacked else 1) * width + shared))
    return nbytes


def conversion_bytes(inventory: Inventory) -> int:
    """Return what rotating a block's largest matrix, or merging an adapter into it, adds to any stage's peak."""
    largest = max(w.parameters // w.matrices for weights in _blocks(inventory).values() for w in weights)
    return 4 * _CONVERSION_COPIES * largest


def correction_bytes(inventory: Inventory, tokens: int, batches: BatchSizes, standard: int) -> int:
    """Return the peak memory with error correction, which holds a block twice, and two streams and their errors.

    `standard` is what `memory_bytes` gives for the same tokens.
    """
    state = _state_bytes(inventory, tokens)
    chunk = min(tokens, batches.tokens)
    blocks = max(2 * _block_bytes(weights, batches, chunk, 1) for weights in _blocks(inventory).values())
    shapes = [weight.shape[-2:] for weight in inventory.weights.values() if weight.writer]
    fit = max(4 * (_REGRESSION_COPIES * columns * (columns + rows)) for rows, columns in shapes)
    return max(PROCESS_BYTES + min(state, _UNTRIMMED_BYTES) + 4 * state + blocks + fit, standard + state)


def distillation_bytes(inventory: Inventory, tokens: int) -> int:
    """Return the peak memory of distillation.

    It holds the rounded model in 16 bits, Adam's state for the scales, the source's head, and one step's activations.
    """
    step = step_tokens(inventory)
    language = [weight for weight in inventory.weights.values() if weight.role not in TOWERS]
    model = sum(weight.parameters * (3 if weight.quantizable else 4) for weight in language)
    features = 4 * tokens * inventory.hidden
    widths = sum(sum(w.shape[-2:]) * (inventory.top_k if w.stacked else 1) for w in language if w.writer)
    activations = 6 * step * widths
    head = (16 * inventory.hidden + 24 * step) * inventory.vocabulary
    return PROCESS_BYTES + model + features + activations + head


def correction_disk_bytes(inventory: Inventory, tokens: int) -> int:
    """Return the disk that error correction takes: two streams, twice, and files for the embedding and one block."""
    block = max(sum(weight.parameters for weight in weights) for weights in _blocks(inventory).values())
    return 16 * tokens * inventory.graph.state_width + 4 * (block + inventory.vocabulary * inventory.hidden)


def comparison_bytes(
    inventory: Inventory, windows: int, length: int, batches: BatchSizes = _SMALL, *, traced: bool = False
) -> int:
    """Return the peak memory while so many windows are compared together. A mixture of experts runs each twice."""
    graph = inventory.graph
    runs = 2 if graph.experts else 1
    together = min(runs * windows, max(1, batches.tokens // length))
    temporary = _temporary_bytes(inventory, together, length) if traced else 0
    blocks = max(
        _block_bytes(weights, batches, together * length, 1, temporary) for weights in _blocks(inventory).values()
    )
    heads = 8 * inventory.vocabulary * inventory.hidden + _logit_bytes(inventory, batches)
    per_token = (4 + 16 * runs) * graph.state_width + 24 * len(graph.experts) * inventory.top_k
    masks = 0
    if length > LONGEST:
        blocks += 4 * _TEMPORARIES * SCORES
        if any(0 < (layer.window or 0) <= length for layer in cache_layers(inventory)):
            masks = _MASK_COPIES * length**2
    return PROCESS_BYTES + windows * length * per_token + masks + max(blocks, heads)


def comparison_peak(
    inventory: Inventory, shape: tuple[int, int], together: int, artifacts: int, resources: Resources
) -> int:
    """Return the peak of comparing artifacts on windows of this shape, of which so many are run together."""
    count, length = shape
    traced = resources.max_memory is not None or length > LONGEST
    figures = count * (_BOOTSTRAP_BYTES + length * (_SCORED_BYTES + _FIGURE_BYTES * artifacts))
    return figures + comparison_bytes(inventory, together, length, resources.backend.batches, traced=traced)


def comparison_batch(inventory: Inventory, windows: Tensor, artifacts: int, resources: Resources) -> tuple[int, int]:
    """Return how many windows to compare together, and the peak then. Each batch reads the weights again."""
    count, length = windows.shape

    def peak(together: int) -> int:
        return comparison_peak(inventory, (count, length), together, artifacts, resources)

    room = peak(1) + (resources.memory - peak(1)) // _BATCH_SHARE
    together = max(1, bisect_right(range(1, count + 1), room, key=peak))
    return together, peak(together)


class Disk(NamedTuple):
    """The bytes that measuring has in the work folder at its peak, and in the end."""

    peak: int
    kept: int


def disk_bytes(inventory: Inventory, tokens: int, dtype: torch.dtype, *, low_disk: bool = False) -> Disk:
    """Return what measuring puts in the work folder.

    The forward pass saves each block's input at the sampled tokens, and its sums over the rest. The backward pass
    replaces those by the block's statistics.
    """
    measured = tokens + validation_shape(tokens).tokens
    state = _state_bytes(inventory, measured)
    held_out = _held_out_bytes(inventory, tokens)
    sampled = gradient_tokens(inventory, tokens)
    has_rest = sampled < tokens
    if has_rest:
        sampled = min(measured, sampled + LONG_WINDOW)  # The sample is a whole number of windows.
    row_bytes: dict[int | None, int] = defaultdict(int)
    for weight in inventory.weights.values():
        if weight.quantizable:
            row_bytes[weight.layer] += 4 * weight.parameters // weight.shape[-1] + 2 * _FILE_BYTES
    kept = 2 * (hessian_bytes(inventory, None, experts=False) + row_bytes[None])
    peak = kept
    overlap = 0  # For a moment, a block has both its input and its statistics.
    for layer in range(inventory.layers):
        statistics = hessian_bytes(inventory, layer, experts=False) + row_bytes[layer]
        inputs = _state_bytes(inventory, sampled) // 4 * dtype.itemsize
        if has_rest:
            inputs += statistics - output_hessian_bytes(inventory, layer)
        routed = inventory.graph.experts.get(layer)
        if routed:
            activations = activation_bytes(inventory, layer, tokens, dtype)
            has_hessians = keeps_hessians(inventory, layer, activations if low_disk else None)
            statistics += hessian_bytes(inventory, layer, experts=True) if has_hessians else activations
            statistics += 2 * routed.hidden**2
            inputs += (sampled if has_hessians else measured) * (routed.hidden * dtype.itemsize + 12 * routed.top_k)
            inputs += 0 if routed.gain else 4 * sampled * routed.hidden
            if has_rest:
                inputs += 2 * routed.hidden**2 + (hessian_bytes(inventory, layer, experts=True) if has_hessians else 0)
        statistics += held_out[layer]
        kept += statistics
        peak += max(statistics, inputs)
        overlap = max(overlap, min(statistics, inputs))
    return Disk(peak + 2 * overlap + 4 * state, kept)


def rounded_bytes(inventory: Inventory, nbytes: int) -> int:
    """Return the disk that an output of `nbytes` takes while it waits in pieces."""
    return nbytes + sum(_FILE_BYTES + _MATRIX_BYTES * w.matrices for w in inventory.weights.values() if w.roundable)


def small_bytes(inventory: Inventory) -> int:
    """Return the bytes of the prices and trials, and of the activations' ranges on text and on random tokens."""
    weights = [weight for weight in inventory.weights.values() if weight.quantizable]
    ranges = _RANGE_BYTES * (len(weights) + inventory.layers + 1)
    firsts = (inventory.input_groups()[name][0] for name in validated_groups(inventory))
    trials = sum(_TRIAL_BYTES * len(validated_matrices(first.matrices)) for first in firsts)
    return sum(_PRICE_BYTES * weight.matrices for weight in weights) + trials + 2 * ranges


def tower_bytes(weights: Iterable[Weight]) -> int:
    """Return the bytes of the saved statistics of these linears of a tower."""
    return sum(2 * (weight.shape[-1] + 1) ** 2 + 4 * weight.shape[0] + _FILE_BYTES for weight in weights)


def observed_bytes(inventory: Inventory, tokens: int = 0, *, caches: bool = True) -> int:
    """Return the bytes of a sample of what each matrix reads and, at most as much again, of what the `caches` hold.

    Every n-th token is kept, for an odd n. That is up to twice SAMPLE where n is 1, and a third more than it otherwise.
    """
    sampled = 2 * SAMPLE if tokens < 4 * SAMPLE else 4 * SAMPLE // 3
    firsts = (input_group[0] for input_group in inventory.input_groups().values())
    inputs = sum(4 * (sampled + 4) * weight.shape[-1] + _MATRIX_BYTES for weight in firsts)
    return 2 * inputs if caches else inputs


def block_bytes(inventory: Inventory, source_bytes: int) -> int:
    """Return about how many bytes the source's largest block takes."""
    largest = max(sum(weight.parameters for weight in weights) for weights in _blocks(inventory).values())
    return -(-source_bytes * largest // inventory.parameters)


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
    """Return the memory of a block's weights, a few of its experts, and so many copies of a chunk's activations."""
    loaded = sum(
        3 * max(w.parameters // w.matrices, min(w.parameters, batches.elements)) if w.stacked else w.parameters
        for w in weights
    )
    width = sum(sum(weight.shape[-2:]) for weight in weights if weight.quantizable)
    return 4 * loaded + max(4 * copies * tokens * width, temporary)
