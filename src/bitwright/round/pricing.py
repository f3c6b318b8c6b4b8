"""The tasks that predict each weight's loss at each scheme, from rounding its weights and its inputs."""

from collections.abc import Sequence

from torch import Tensor

from bitwright.allocate.activations import channel_costs
from bitwright.allocate.bases import Reader, Shares, has_grid, shares_of
from bitwright.allocate.prices import PredictedLosses, predict_losses
from bitwright.allocate.sampling import RowSample, sample_rows
from bitwright.codecs.scheme import FLOAT, Scheme
from bitwright.measure.hessians import Hessians
from bitwright.measure.input_losses import BLOCKS
from bitwright.measure.observations import Observations
from bitwright.measure.smoothing import gains_from_smoothing
from bitwright.model.weights.weight import Weight
from bitwright.round.tasks import Quantizer, Task
from bitwright.solver.basis import Basis
from bitwright.store.scratch import save_with_notes


def price_tasks(quantizer: Quantizer, tasks: Sequence[Task]) -> None:
    """Predict the losses of a bundle of tasks, and save each task's as its result."""
    for task, hessians in quantizer.hessians(tasks):
        predicted = {name: _predict(quantizer, task, hessians, name) for name in task.schemes}
        save_with_notes({}, predicted, task.result)


def _predict(quantizer: Quantizer, task: Task, hessians: Hessians, name: str) -> PredictedLosses:
    target = quantizer.target
    weight = quantizer.weights.inventory.weights[name]
    schemes = task.schemes[name]
    W = quantizer.load(weight, task.experts)
    basis = target.basis(weight, next(scheme for scheme in schemes if scheme != FLOAT), W, hessians.H)
    sample = sampled(quantizer, weight, W, hessians, basis)
    smoothing = _smoothing_scales(quantizer.observations, weight)
    losses = predict_losses(target, weight, schemes, W, sample, smoothing)

    input_losses = _kernels_input_losses(quantizer, weight, schemes, hessians)
    shares = Shares()
    if has_grid(W.shape[2]) and not basis:
        reader = None if weight.stacked else as_reader(quantizer, weight, W, hessians, sample)
        shares = shares_of(sample, reader)
        folded = quantizer.smoothing.columns.get(name)
        if reader and folded is not None:  # The inputs' losses were measured without these scales.
            input_losses = [loss / reader.input_share(1 / folded) for loss in input_losses]

    # Some schemes state that the runtime rounds the inputs too.
    roundings = [target.inputs(weight, scheme) for scheme in schemes]
    inputs = quantizer.observations.inputs(weight) if any(roundings) else None
    if inputs and quantizer.measurements:
        costs = channel_costs(quantizer.measurements, hessians, weight, W, inputs)
        for index, rounding in enumerate(roundings):
            if rounding:
                noise = inputs.noise(rounding, smoothing if gains_from_smoothing(rounding) else None)
                input_losses[index] += float(noise @ costs)
    return PredictedLosses(losses, input_losses, sample.by_matrix, shares)


def sampled(quantizer: Quantizer, weight: Weight, W: Tensor, hessians: Hessians, basis: Basis | None) -> RowSample:
    """Return a sample of the rows of W [matrices, rows, columns], with the pivots of its H in a basis."""
    precision = quantizer.weights.backend.at(quantizer.precision).precision
    pivots = hessians.pivots(basis, precision).cpu()
    return sample_rows(W, hessians.importance[weight.name], pivots, basis, weight.matrices)


def as_reader(quantizer: Quantizer, weight: Weight, W: Tensor, hessians: Hessians, sample: RowSample) -> Reader:
    """Return what choosing channel scales needs to know of a dense weight W [1, rows, columns]."""
    assert hessians.H is not None
    input_losses = _kernels_input_losses(quantizer, weight, quantizer.target.schemes(weight), hessians)
    return Reader.of(W[0], hessians.importance[weight.name][0], sample, hessians.H[0], max(input_losses, default=0.0))


def _kernels_input_losses(
    quantizer: Quantizer, weight: Weight, schemes: Sequence[Scheme], hessians: Hessians
) -> list[float]:
    """Return each scheme's loss from the runtime's kernels, which may round the inputs to 8 bits unasked."""
    target = quantizer.target
    measured = dict(zip(BLOCKS, hessians.input_losses[weight.name].tolist(), strict=True))
    blocks = [target.input_block(weight, scheme) for scheme in schemes]
    # A rotation evens the channels out, so that even a wide block loses no more than a narrow one did.
    return [measured[BLOCKS[0] if target.rotates(weight) else block] if block else 0.0 for block in blocks]


def _smoothing_scales(observations: Observations, weight: Weight) -> Tensor | None:
    """Return what smoothing would multiply a weight's columns by, or None if it cannot be smoothed."""
    for mapping, scales in observations.smoothing(weight.layer).items():
        if weight.name in mapping.readers:
            return scales
    return None
