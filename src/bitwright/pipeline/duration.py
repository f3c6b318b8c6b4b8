"""Estimate a job's time from the headers and from this device's measured rates.

Each stage's work is counted in four kinds: matmul operations in float32, in the passes' precision and in integers, and
passes over the elements of tensors. What Python itself takes is counted in seconds. docs/benchmarks.md holds the result
against the times of three models.
"""

import time
from collections.abc import Callable
from dataclasses import astuple, dataclass
from functools import partial

import torch

from bitwright.backend.device import CPU, Backend, BatchSizes
from bitwright.calibrate.windows import HELD_OUT_LENGTH, HELD_OUT_WINDOWS, LONG_WINDOW
from bitwright.measure.held_out import validated_groups, validated_matrices
from bitwright.measure.hessians import expert_ranges, row_tiles
from bitwright.measure.measurements import keeps_hessians
from bitwright.measure.sample import gradient_tokens, validation_shape
from bitwright.model.graph.cache import cache_layers
from bitwright.model.run.lowbit import Integers
from bitwright.model.weights.inventory import Inventory
from bitwright.model.weights.weight import Weight
from bitwright.recipe import current_recipe
from bitwright.round.batching import FULL_ROWS, most_together, rows_at_once

#: The titles of the stages whose results a work folder keeps for other sizes and formats.
WRITING_TEXT = "Writing calibration text"
MEASURING = "Measuring"
VALIDATING = "Validating"

#: Importing, tracing the model and the trial in its runtime.
STARTING_SECONDS = 9.0
#: A job reads the source so many times, at so many bytes a second.
_READS = 7
_READ_RATE = 3e9
#: A job's matmuls reach this share of the rate of a large square one.
_MATMUL_SHARE = 0.85
#: Attention and the few rows of generating reach these shares of a job's rate.
_ATTENTION_SHARE = 0.5
_GENERATING_SHARE = 0.7

#: The passes over each input and output of a linear: going forward, in the backward pass, and in a comparison.
_FORWARD_PASSES = 8
_BACKWARD_PASSES = 10
_COMPARING_PASSES = 3
#: The passes over a logit, over an element of H in measuring, and over one each time that H is factored.
_LOGIT_PASSES = 8
_SUMMING_PASSES = 25
_FACTORING_PASSES = 20
#: The passes over a weight to round it to integers, to round and pack it, and to decode it.
_ENCODING_PASSES = 20
_ROUNDING_PASSES = 30
_DECODING_PASSES = 20

#: On a CPU, the kernel takes as long for a weight as so many float32 operations: on a grid, and in a codebook.
_GRID_OPERATIONS = 3500
_CODEBOOK_OPERATIONS = 9000
#: On an H100 it takes so long for a column of a launch, in each pass.
_WARP_SECONDS = 12e-6
#: About so many schemes fall to one matrix over the layers, and only matrices of one scheme share a launch.
_SCHEMES = 3
#: Python takes so long to generate a token in one block, in one expert, and to price and round one weight.
_BLOCK_SECONDS = 1e-3
_EXPERT_SECONDS = 1e-4
_WEIGHT_SECONDS = 0.03
#: Searching an input group's sample of rows at every scheme takes so long.
_PRICING_SECONDS = 0.04

#: Quick effort runs about so many tokens, and its kernel takes this share of standard effort's time.
_PROBED_TOKENS = 650
_QUICK_KERNEL = 0.4
#: Max effort's kernel takes so many times as long, and its error correction as long as so many forward passes.
_MAX_KERNEL = 4
_CORRECTING_PASSES = 8

#: The questions of a card and their answers have about so many tokens.
_ANSWERED_TOKENS = 9000

#: Triangles are computed in blocks of this size, which overhang the diagonal.
_OVERHANG = 128
#: The side of the matrices that time a CPU.
_PROBE = 2048


@dataclass(frozen=True)
class Work:
    """The work of a stage, or the amount of each kind that a device does in a second."""

    #: Floating-point operations in float32, and in the precision of the passes.
    exact: float = 0.0
    narrow: float = 0.0
    #: Operations in 8-bit integers where the job uses them, and otherwise in the precision of the passes.
    integer: float = 0.0
    #: Elements that one operation reads and writes.
    elements: float = 0.0
    seconds: float = 0.0

    def __add__(self, other: "Work") -> "Work":
        return Work(*(mine + theirs for mine, theirs in zip(astuple(self), astuple(other), strict=True)))

    def __mul__(self, factor: float) -> "Work":
        return Work(*(amount * factor for amount in astuple(self)))

    @property
    def operations(self) -> int:
        """The operations of all the matmuls."""
        return int(self.exact + self.narrow + self.integer)

    def time(self, rates: "Work") -> float:
        """Return the seconds that this takes at the rates of `measure_rates`."""
        return sum(amount / rate for amount, rate in zip(astuple(self), astuple(rates), strict=True))


def first_stages(
    inventory: Inventory, tokens: int, passages: tuple[int, int, int], backend: Backend, nbytes: int
) -> dict[str, Work]:
    """Return, by title, the work of the stages that all sizes share, for a source of `nbytes`.

    Args:
        tokens: The calibration tokens, which are none at quick effort.
        passages: How many passages the model writes, their length, and how many of them it writes at once.
    """
    stages = {"Checking the weights": Work(seconds=_READS * nbytes / _READ_RATE)}
    if not tokens:
        return stages
    measured = tokens + validation_shape(tokens).tokens
    return stages | {
        WRITING_TEXT: _writing(inventory, *passages, backend),
        MEASURING: _measuring(inventory, tokens)
        + _attention(inventory, measured + 4 * gradient_tokens(inventory, tokens)),
        VALIDATING: _validating(inventory, tokens),
    }


def size_stages(inventory: Inventory, tokens: int, backend: Backend, codebooks: float, effort: str) -> dict[str, Work]:
    """Return, by title, the work of the stages that each size repeats.

    Args:
        tokens: The calibration tokens, which are none at quick effort.
        codebooks: The share of the weights that are rounded to a codebook.
    """
    kernel = _kernel(inventory, backend, codebooks)
    scored = HELD_OUT_WINDOWS * HELD_OUT_LENGTH
    if not tokens:
        probing = Work(exact=2 * _PROBED_TOKENS * inventory.active_parameters, elements=8 * inventory.parameters)
        rounding = kernel * _QUICK_KERNEL + Work(elements=_ROUNDING_PASSES * inventory.parameters)
        return {"Probing": probing, "Rounding": rounding, "Comparing": _comparing(inventory, scored // 4)}
    factoring = _factoring(inventory, tokens)
    rounding = factoring + _feeding_back(inventory) + kernel
    if effort == "max":
        correcting = Work(exact=2 * _CORRECTING_PASSES * tokens * inventory.active_parameters)
        rounding = factoring + (_feeding_back(inventory) + kernel) * _MAX_KERNEL + correcting
    pricing = factoring + Work(seconds=_PRICING_SECONDS * len(inventory.input_groups()))
    return {"Pricing": pricing, "Rounding": rounding, "Comparing": _comparing(inventory, scored)}


def evidence_stages(
    inventory: Inventory, tokens: int, scored: int, *, is_first: bool, baseline: bool
) -> list[tuple[str, Work]]:
    """Return the stages that take the place of one size's comparison, if `scored` tokens go on a publisher's card.

    The first size also has the source answer, and llama.cpp measure its importance matrix on the calibration `tokens`.
    """
    forward = Work(exact=2 * inventory.active_parameters)
    answering = forward * (_ANSWERED_TOKENS / _GENERATING_SHARE)
    stages = [("Comparing", _comparing(inventory, scored)), ("Answering", answering * (1 + is_first))]
    if baseline:
        making = forward * (tokens * is_first) + Work(exact=_GRID_OPERATIONS * inventory.parameters)
        stages += [("Making the baseline", making), ("Comparing", _comparing(inventory, scored) * 0.6)]
        stages.append(("Answering", answering))
    return stages


def matmul_operations(inventory: Inventory, tokens: int) -> int:
    """Return the operations of the matmuls from measuring to rounding, without attention and the kernel."""
    solving = _factoring(inventory, tokens) * 2 + _feeding_back(inventory)
    return (_measuring(inventory, tokens) + _validating(inventory, tokens) + solving).operations


def _writing(inventory: Inventory, count: int, length: int, at_once: int, backend: Backend) -> Work:
    """Return the work of writing text. Every step reads the weights that its tokens use, and their caches."""
    if not count:
        return Work()
    steps = -(-count // at_once) * length
    experts = min(inventory.experts, inventory.top_k * at_once) * len(inventory.graph.experts)
    weights = min(inventory.parameters, inventory.active_parameters * at_once)
    cache = sum(layer.nbytes(length // 2) for layer in cache_layers(inventory))
    passes = _FORWARD_PASSES * _activations(inventory) + _LOGIT_PASSES * inventory.vocabulary + cache
    one_at_a_time = 0 if backend.slow_to_launch else experts
    return Work(
        integer=2 * inventory.active_parameters * count * length / _GENERATING_SHARE,
        elements=_ENCODING_PASSES * inventory.parameters + steps * weights / 8 + count * length * passes,
        seconds=steps * (_BLOCK_SECONDS * inventory.layers + _EXPERT_SECONDS * one_at_a_time),
    )


def _measuring(inventory: Inventory, tokens: int) -> Work:
    """Return the work of both passes, without attention."""
    sampled = gradient_tokens(inventory, tokens)
    tokens += validation_shape(tokens).tokens
    work = Work(elements=_LOGIT_PASSES * sampled * inventory.vocabulary)
    work += Work(elements=(_FORWARD_PASSES * tokens + _BACKWARD_PASSES * sampled) * _activations(inventory))
    for input_group in inventory.input_groups().values():
        first = input_group[0]
        product, hessian = _per_token(inventory, input_group)
        output_hessian = sum(size * (size + _OVERHANG) for size in row_tiles(first))
        work += Work(integer=sampled * output_hessian, elements=_SUMMING_PASSES * first.matrices * first.shape[-1] ** 2)
        if first.layer is None or first.is_table:
            is_head = inventory.tied or first.name == inventory.graph.head
            work += Work(narrow=2 * sampled * product * is_head, integer=(tokens if is_head else sampled) * hessian)
            continue
        linears = inventory.graph.linears
        is_last_op = any(linears[name].is_last_op for name in first.fills if name in linears)
        is_run_again = not (first.writes_residual if first.stacked else is_last_op)
        is_summed = not first.stacked or keeps_hessians(inventory, first.layer)
        work += Work(
            narrow=sampled * product * (1 + is_run_again),
            integer=tokens * (product + hessian * is_summed),
            elements=_ENCODING_PASSES * sum(weight.parameters for weight in input_group),
        )
    return work


def _validating(inventory: Inventory, tokens: int) -> Work:
    """Return the work of factoring each validated H and G at every strength, and of solving for the held-out tokens."""
    held_out = validation_shape(tokens).tokens
    tries = len(current_recipe().strengths)
    work = Work()
    for name in validated_groups(inventory) if held_out else ():
        first = inventory.input_groups()[name][0]
        seen = held_out * inventory.top_k / first.matrices if first.stacked else held_out
        for size in (first.shape[-1], *row_tiles(first)):
            exact = (tries + 1) * (size**3 / 3 + seen * size**2)
            one = Work(exact=exact, elements=(tries + 1) * _FACTORING_PASSES * size**2)
            work += one * len(validated_matrices(first.matrices))
    return work


def _factoring(inventory: Inventory, tokens: int) -> Work:
    """Return the work of loading and factoring every H and G, which pricing and rounding each do."""
    work = Work()
    for input_group in inventory.input_groups().values():
        first = input_group[0]
        sizes = [first.shape[-1]] * first.matrices + row_tiles(first)
        work += Work(exact=sum(size**3 for size in sizes) / 3, elements=_FACTORING_PASSES * sum(s**2 for s in sizes))
        if first.stacked and not keeps_hessians(inventory, first.layer or 0):
            product, hessian = _per_token(inventory, input_group)
            input_gradients = 0 if first.writes_residual else gradient_tokens(inventory, tokens) * product
            work += Work(narrow=input_gradients, integer=tokens * (product + hessian))
    return work


def _feeding_back(inventory: Inventory) -> Work:
    """Return the work of error feedback and of packing, without the kernel."""
    work = Work()
    for input_group in inventory.input_groups().values():
        first = input_group[0]
        rows = sum(weight.shape[-2] for weight in input_group)
        columns = first.shape[-1]
        descents = current_recipe().standard.for_width(columns).descents
        feedback = (1 + 2 * descents) * rows * columns**2 + columns * sum(size**2 for size in row_tiles(first))
        work += Work(narrow=feedback, elements=_ROUNDING_PASSES * rows * columns) * first.matrices
    return work


def _kernel(inventory: Inventory, backend: Backend, codebooks: float) -> Work:
    weights = [weight for weight in inventory.weights.values() if weight.quantizable]
    overhead = Work(seconds=_WEIGHT_SECONDS * len(weights))
    operations = _GRID_OPERATIONS + codebooks * (_CODEBOOK_OPERATIONS - _GRID_OPERATIONS)
    if backend.device == CPU:
        return overhead + Work(exact=operations * sum(weight.parameters for weight in weights))
    if backend.has_kernel:
        passes = 3 * operations / _GRID_OPERATIONS
        return overhead + Work(seconds=_WARP_SECONDS * passes * launched_columns(inventory, backend.batches))
    on_host = Work(exact=operations * sum(weight.parameters for weight in weights))
    return overhead + Work(seconds=on_host.exact / matmul_rate(Backend()))


def _comparing(inventory: Inventory, tokens: int) -> Work:
    """Return the work of running the source, the output and round-to-nearest. With experts, the output runs twice."""
    runs = 3 if inventory.graph.experts else 2
    operations = 2 * tokens * inventory.active_parameters
    passes = _COMPARING_PASSES * _activations(inventory) + _LOGIT_PASSES * inventory.vocabulary
    elements = (runs + 1) * tokens * passes + 2 * _DECODING_PASSES * inventory.parameters
    return Work(exact=runs * operations, narrow=operations, elements=elements)


def _attention(inventory: Inventory, tokens: int) -> Work:
    """Return the work of attention for so many tokens, each of which sees half a window."""
    return Work(exact=2 * LONG_WINDOW * inventory.hidden * inventory.layers * tokens / _ATTENTION_SHARE)


def _per_token(inventory: Inventory, input_group: list[Weight]) -> tuple[int, int]:
    """Return the operations for one token of an input group's products, and of its H."""
    columns = input_group[0].shape[-1]
    uses = inventory.top_k if input_group[0].stacked else 1
    rows = sum(weight.shape[-2] for weight in input_group)
    return 2 * uses * rows * columns, uses * columns * (columns + _OVERHANG)


def _activations(inventory: Inventory) -> int:
    """Return the elements that the blocks' linears read and write for one token."""
    linears = (weight for weight in inventory.weights.values() if weight.writer and weight.layer is not None)
    return sum(sum(weight.shape[-2:]) * (inventory.top_k if weight.stacked else 1) for weight in linears)


def launched_columns(inventory: Inventory, batches: BatchSizes) -> float:
    """Return how many columns a GPU's kernel rounds one after another. Until it is full, more rows cost no time."""

    def rows(weight: Weight) -> int:
        alike = min(most_together([weight], batches.room), -(-inventory.layers // _SCHEMES))
        return rows_at_once(weight) * (expert_ranges(weight, batches.elements)[0].stop if weight.stacked else alike)

    return sum(w.parameters / min(FULL_ROWS, rows(w)) for w in inventory.weights.values() if w.quantizable)


def measure_rates(backend: Backend) -> Work:
    """Time the device at the backend's precision, and return how much of each kind of work a job does in a second."""
    exact = matmul_rate(backend.at(torch.float32))
    narrow = exact if backend.precision.exact else matmul_rate(backend)
    size = _PROBE if backend.device == CPU else 4 * _PROBE
    x = torch.ones(size, size, device=backend.device)
    integer = narrow
    if backend.precision.integers:
        integer = 2 * size**3 / _least_seconds(partial(Integers([x]).linear, x))
    elements = size**2 / _least_seconds(partial(torch.mul, x, x, out=torch.empty_like(x)))
    return Work(_MATMUL_SHARE * exact, _MATMUL_SHARE * narrow, _MATMUL_SHARE * integer, elements, seconds=1.0)


def matmul_rate(backend: Backend) -> float:
    """Time a matmul at the backend's precision, and return its operations per second."""
    size = _PROBE if backend.device == CPU else 2 * _PROBE
    x = backend.precision.operand(torch.ones(size, size, device=backend.device))
    return 2 * size**3 / _least_seconds(partial(torch.matmul, x, x))


def _least_seconds(step: Callable[[], torch.Tensor]) -> float:
    least = float("inf")
    for _ in range(4):
        start = time.perf_counter()
        step()[0, 0].item()  # Reading an element waits for the device.
        least = min(least, time.perf_counter() - start)
    return least
