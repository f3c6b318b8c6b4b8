"""Judge each way to regularize H and G by its loss on held-out tokens, which has a closed form.

Error feedback turns independent rounding noise Z into the error E = (I + F)⁻¹ Z L⁻ᵀ, where L is the unit triangular
factor of H, and F the feedback along rows under G. A window of tokens with inputs x and output gradients g then loses

    E[(Σₜ gₜ E xₜ)²] = Σₜ Σₛ (aₜ · aₛ) (bₜ · bₛ)        a = g (I + F)⁻¹,  b = x L⁻¹

for noise of unit variance. So a choice costs one factoring and one triangular solve, and no rounding. The terms between
two tokens matter where attention averages their errors: they double the loss of a value projection.

`try_strengths` does this for one matrix, and `choose` pools the results of each kind of matrix.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bitwright.backend.precision import Precision
from bitwright.calibrate.library import VALIDATION_WINDOWS
from bitwright.measure.held_out import kind_of
from bitwright.measure.hessians import (
    Shrinkage,
    has_pooled_hessian,
    regularized_hessians,
    regularized_output_ldl,
    row_tiles,
)
from bitwright.measure.measurements import Measurements
from bitwright.model.weights.rotation import Rotation
from bitwright.model.weights.weight import Weight
from bitwright.recipe import current_recipe
from bitwright.solver.hessian import factor

Losses = NDArray[np.float64]


class Trials(NamedTuple):
    """The KL per token that rounding noise of unit variance causes in one matrix. It is saved as JSON."""

    #: What the whole H and G predict at the usual strengths, which is how the matrix is priced.
    predicted: float
    #: [strengths, windows]: the held-out loss at each strength for H, without G.
    by_H: list[list[float]]
    #: [strengths, windows]: the same at each strength for G, and the usual one for H. It is empty without a G.
    by_G: list[list[float]]


class Choice(NamedTuple):
    """What validation found for one kind of matrix."""

    shrinkage: Shrinkage
    #: The held-out loss at that shrinkage, as a share of that at the usual one.
    share_of_usual: float
    #: By validated layer: the held-out loss as a multiple of the predicted one.
    factors: dict[int, float]

    def factor(self, layer: int) -> float:
        """Return what to multiply a layer's predicted losses by.

        It lies halfway between the factor of the nearest validated layers and the median of them all, since a layer
        that forms an attention sink says little about its neighbours.
        """
        layers = sorted(self.factors)
        logarithms = np.log([self.factors[validated] for validated in layers])
        return math.exp((np.interp(layer, layers, logarithms) + np.median(logarithms)) / 2)


#: By the `kind_of` an input group.
Choices = Mapping[str, Choice]


def try_strengths(
    measurements: Measurements, input_group: list[Weight], matrix: int, rotation: Rotation, precision: Precision
) -> Trials | None:
    """Return the losses of one matrix of an input group, or None if no validation token reached it."""
    first = input_group[0]
    name = first.input_group
    strengths = current_recipe().strengths
    statistics, held = measurements.load_apart(name, matrix)
    if not held:
        return None
    pooled = measurements.load_apart(f"{name}.pooled")[0].H[0] if has_pooled_hessian(first) else None
    windows = [(held.windows == window).nonzero()[:, 0] for window in range(VALIDATION_WINDOWS)]

    def products(vectors: Tensor) -> list[Tensor]:
        """Return, for each window, the dot products [tokens, tokens] of its tokens' vectors."""
        return [of_window @ of_window.T for of_window in (vectors[tokens].float() for tokens in windows)]

    def of_inputs(strength: float) -> list[Tensor]:
        H = regularized_hessians(input_group, statistics, pooled, (), rotation, strength).H
        assert H is not None
        ldl = factor(H, 1, precision)
        return products(_after_feedback(held.x, ldl.order[0], ldl.feedback[0]))

    def losses(inputs: list[Tensor], gradients: list[Tensor]) -> list[float]:
        return [float((b.double() * a).sum()) for b, a in zip(inputs, gradients, strict=True)]

    inputs = {strength: of_inputs(strength) for strength in strengths}
    plain_gradients = products(held.g)
    by_H = [losses(inputs[strength], plain_gradients) for strength in strengths]

    by_G = []
    sizes = row_tiles(first) if current_recipe().row_feedback else []
    measured_tiles = [measurements.load_apart(f"{name}.rows{index}")[0] for index in range(len(sizes))]
    for strength in strengths if sizes else ():
        tiles = [regularized_output_ldl(G, strength) for G in measured_tiles]
        parts = zip(held.g.split(sizes, 1), tiles, strict=True)
        gradients = torch.cat([_after_feedback(g, tile.order, tile.feedback) for g, tile in parts], 1)
        by_G.append(losses(inputs[1.0], products(gradients)))

    statistics = measurements.load(name, slice(matrix, matrix + 1))
    whole = measurements.regularized(input_group, statistics, rotation)
    importance = sum(float(rows.sum()) for rows in whole.importance.values())
    return Trials(importance * float(whole.pivots(None, precision).sum()), by_H, by_G)


def _after_feedback(vectors: Tensor, order: Tensor, feedback: Tensor) -> Tensor:
    """Return v (I + feedback)⁻¹ for vectors [tokens, n], whose elements are first put in the feedback's `order`."""
    ordered = vectors[:, order].float()
    solved: Tensor = torch.linalg.solve_triangular(feedback, ordered, upper=False, left=False, unitriangular=True)
    return solved


def choose(results: Iterable[tuple[Weight, Trials]]) -> Choices:
    """Return the choice for each kind of matrix, from the trials of its matrices.

    Losses are compared by their geometric mean over layers and windows. So each window has one vote, however large the
    gradient of one of its tokens is.
    """
    by_kind: dict[str, dict[int, list[Trials]]] = defaultdict(lambda: defaultdict(list))
    for weight, trials in results:
        if trials.predicted > 0 and 0 < np.sum(trials.by_H) + np.sum(trials.by_G) < math.inf:
            by_kind[kind_of(weight.input_group)][weight.layer or 0].append(trials)
    chosen = {kind: _choose_shrinkage(list(by_layer.values())) for kind, by_layer in by_kind.items()}
    if not chosen:
        return {}

    # A window of a hard kind of text loses more everywhere. That counts in the sum, but not in who gets the bits.
    hardness = np.concatenate([ratios for *_, ratios in chosen.values()]).mean(0)
    evening = np.divide(hardness.mean(), hardness, out=np.zeros_like(hardness), where=hardness > 0)
    choices = {}
    for kind, (shrinkage, share_of_usual, ratios) in chosen.items():
        factors = dict(zip(by_kind[kind], (ratios @ evening).tolist(), strict=True))
        choices[kind] = Choice(shrinkage, share_of_usual, factors)
    return choices


def _choose_shrinkage(layers: Sequence[Sequence[Trials]]) -> tuple[Shrinkage, float, Losses]:
    """Return a kind's shrinkage, its `share_of_usual`, and each loss [layers, windows] over the layer's prediction."""
    recipe = current_recipe()
    usual = recipe.strengths.index(1.0)
    # A layer's experts add up, which gives [layers, strengths, windows].
    by_H = np.array([np.sum([trials.by_H for trials in matrices], 0) for matrices in layers])
    by_G = np.array([np.sum([trials.by_G for trials in matrices], 0) for matrices in layers])
    baseline = by_H[:, usual]

    strength_H, share = _least(_mean_ratios(by_H, baseline))
    strength_G = None
    losses = baseline * share
    if by_G.size:
        ratios = _mean_ratios(by_G, baseline)
        best, share_G = _least(ratios)
        if share_G <= 1 - recipe.least_output_gain:
            strength_G = best
            losses = by_G[:, ratios.argmin()] * share * share_G / ratios.min()
        share *= (1.0 if strength_G is None else share_G) / float(ratios[usual])
    predicted = np.array([sum(trials.predicted for trials in matrices) for matrices in layers])
    return Shrinkage(strength_H, strength_G), share, losses / predicted[:, None]


def _mean_ratios(losses: Losses, baseline: Losses) -> Losses:
    """Return the geometric means [strengths] of losses [layers, strengths, windows] over those of a baseline."""
    by_strength = np.moveaxis(losses, 1, 0)
    has_tokens = (baseline > 0) & (by_strength > 0).all(0)
    means: Losses = np.exp(np.log(by_strength[:, has_tokens] / baseline[has_tokens]).mean(1))
    return means


def _least(ratios: Losses) -> tuple[float, float]:
    """Return the best strength and its ratio: the vertex of a parabola, on log scales, or else an end of the range."""
    strengths = current_recipe().strengths
    best = int(ratios.argmin())
    if best in (0, len(strengths) - 1):
        return strengths[best], float(ratios[best])
    around = slice(best - 1, best + 2)
    parabola = np.polyfit(np.log(strengths[around]), np.log(ratios[around]), 2)
    vertex = -parabola[1] / (2 * parabola[0])
    return float(f"{math.exp(vertex):.2g}"), math.exp(np.polyval(parabola, vertex))
