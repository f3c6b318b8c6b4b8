"""The Hessians under which weights are rounded: how they are summed, weighted and regularized.

A linear has an input x and an output gradient g at each token. An error E = W − Ŵ in its weights adds about
tr(G E H Eᵀ) to the KL, which is a Kronecker factoring of the Fisher information:

    H = Σ |g|² x xᵀ       GPTQ's Hessian, with tokens weighted as in GuidedQuant (arXiv 2505.07004)
    G = Σ g gᵀ / |g|²     the output Hessian, as in YAQA (arXiv 2505.22988)

This file follows H in order:

1. Sum it: `Accumulator` for H, and `OutputHessian` for G. block.py and experts.py feed them in the backward pass.
   Most tokens get no gradients, and forward.py adds those to `InputSums`, which `Accumulator.finish` takes in.
   measurements.py saves the sums as they are, and reads them back as `Statistics`.
2. Regularize it: `regularize` has the formula, and `regularized_hessians` applies it to an input group. How strongly
   each kind of matrix is shrunk is chosen on held-out tokens, in validation.py.
3. Factor it: `Hessians.pivots` serves allocate/prices.py, and `Hessians.ldl` serves round/quantize.py.

An input group is a set of linears that share one H, such as a gate and an up projection. The constants are in
recipe.py.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from bitwright.backend.device import BACKENDS, Backend
from bitwright.backend.precision import EXACT, Precision
from bitwright.measure.held_out import NO_VALIDATION, Holder, ValidationShape
from bitwright.measure.input_losses import BLOCKS
from bitwright.measure.triangles import add_gram, pack_triangle
from bitwright.model.weights.rotation import UNROTATED, Rotation
from bitwright.model.weights.weight import Weight
from bitwright.recipe import current_recipe
from bitwright.solver.basis import Basis
from bitwright.solver.hessian import BlockLDL, OutputLDL, factor
from bitwright.solver.placement import solver_device

#: The finished sums of one matrix, as they are saved: "hessian" (a packed triangle), "shares", "tokens" and
#: "input_losses". A validated matrix also has the tensors of its `HeldOut`.
Sums = dict[str, Tensor]

#: An expert that no sampled token reached has no known weight. With this one, its H keeps the shape of its inputs.
_LEAST_TRACE = 1e-20
#: A gradient below this share of the median, such as that of a window's first query, is rounding noise.
_GRADIENT_NOISE = 1e-3


# 1. Summing


class Accumulator:
    """The running sums of one matrix, in float32: H = Σ |g|² x xᵀ, and each row's gradient energy Σ g².

    With a `power`, tokens are weighted by that power of |g|², and H is scaled to the same total weight in the end.
    Without `hessian`, only the energies are summed.

    Where each of these tokens `stands_for` several of the text, `finish` adds the `InputSums` of the others, at the
    weight of an ordinary token. No such sum shows how much an outlier weighs, such as an attention sink at the value
    projection. So what an outlier has beyond an ordinary token's weight is counted `stands_for` times here.

    A matrix that `holds_out` the validation tokens leaves them out of H, and `finish` returns them beside it.
    """

    def __init__(
        self,
        rows: int,
        columns: int,
        backend: Backend,
        *,
        hessian: bool = True,
        power: float = 1.0,
        stands_for: float = 1.0,
        holds_out: ValidationShape = NO_VALIDATION,
    ) -> None:
        size = columns if hessian else 0
        self.backend = backend
        #: H [columns, columns], which is valid only on and below the diagonal.
        self.lower = torch.zeros(size, size, device=backend.device)
        self.energy = torch.zeros(rows, device=backend.device)
        self.tokens = 0
        #: The sum of what `input_losses` gives, which the caller adds to.
        self.input_losses = torch.zeros(len(BLOCKS), device=backend.device)
        self._holder = Holder(holds_out) if holds_out.tokens else None
        self._power = power
        self._stands_for = stands_for
        self._total_weight = torch.zeros((), device=backend.device)
        #: The trace of H, without what outliers have beyond an ordinary token.
        self._ordinary_trace = torch.zeros((), device=backend.device)

    def add(self, x: Tensor, g: Tensor, places: Tensor | None = None, *, overwrite: bool = False) -> Tensor:
        """Add tokens with inputs x [..., columns] and output gradients g [..., rows], and return each one's |g|².

        `places` [tokens] are their indices in the passes, which tell the validation tokens from the others. With
        `overwrite`, x and g are overwritten, which saves copying them.
        """
        x = x.flatten(0, -2)
        g = g.flatten(0, -2)
        squares = torch.mul(g, g, out=g if overwrite and not self._holder else None)
        token_energy = squares.sum(-1)
        if len(self.lower):
            self._add_weighted(x, g, token_energy**self._power, places, overwrite=overwrite)
        # A grouped linear has an input for each range of its rows, so several lines of g make up one token.
        self.energy += squares.reshape(-1, len(self.energy)).sum(0)
        self.tokens += len(squares)
        return token_energy

    def _add_weighted(self, x: Tensor, g: Tensor, weights: Tensor, places: Tensor | None, *, overwrite: bool) -> None:
        """Add Σ weight · x xᵀ to H. The outliers' excess is added apart, since it is too large to be rounded."""
        self._total_weight += weights.sum()
        excess = torch.zeros_like(weights)
        if self._stands_for > 1:
            weights, excess = self._split_outliers(x, weights)
        is_summed = self._hold_out(x, g, weights + excess, places)
        if is_summed is not None:
            x = x[is_summed]
            weights = weights[is_summed]
            excess = excess[is_summed]
        if self._stands_for > 1:
            (outliers,) = excess.nonzero().unbind(1)
            self.add_vectors(x[outliers] * excess[outliers].sqrt()[:, None])
        if len(x):
            v = torch.mul(x, weights.sqrt()[:, None], out=x if overwrite else None)
            add_gram(self.lower, v, self.backend, may_round=self._stands_for > 1)

    def _split_outliers(self, x: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Return the weights with each outlier cut to the median token, and `stands_for` times what was cut off."""
        traces = weights * torch.linalg.vector_norm(x, dim=-1).square()
        median = _median_above_zero(traces)
        is_outlier = traces > current_recipe().outlier_ratio * median
        self._ordinary_trace += torch.where(is_outlier, median, traces).sum()
        ordinary = torch.where(is_outlier, weights * (median / traces), weights)
        return ordinary, (weights - ordinary) * self._stands_for

    def _hold_out(self, x: Tensor, g: Tensor, weights: Tensor, places: Tensor | None) -> Tensor | None:
        """Keep the validation tokens aside, and return the mask of the others, or None if nothing is held out."""
        if not self._holder or places is None or len(places) != len(x):
            return None
        return ~self._holder.take(x, g, weights, places)

    def add_directions(self, unit: Tensor, places: Tensor | None) -> None:
        """Add Σ u uᵀ for vectors `unit` [tokens, columns] of about one size, which are overwritten."""
        self.tokens += len(unit)
        is_summed = self._hold_out(unit, unit[:, :1], unit.new_ones(len(unit)), places)
        summed = unit if is_summed is None else unit[is_summed]
        if len(summed):
            add_gram(self.lower, summed, self.backend, may_round=True)

    def add_lookups(self, ids: Tensor, g: Tensor) -> None:
        """Add the gradients g [..., columns] of an embedding's rows. A row's error meets g directly, so H = Σ g gᵀ."""
        ids = ids.flatten()
        inside = (ids >= 0) & (ids < len(self.energy))
        ids = ids[inside]
        g = g.flatten(0, -2)[inside]
        self.add_vectors(g)
        # This is summed on the host, since a GPU adds the terms of one row in any order.
        self.energy.copy_(self.energy.cpu().index_add_(0, ids.cpu(), g.square().sum(-1).cpu()))
        self.tokens += len(g)

    def add_vectors(self, v: Tensor) -> None:
        """Add vᵀ v to H, for v [tokens, columns]."""
        if len(v):
            add_gram(self.lower, v, self.backend)

    def finish(self, total_tokens: int, rest: Sums | None = None) -> Sums:
        """Return the sums to be saved. H is scaled so that Σ share · e H eᵀ over the rows predicts the KL per token.

        `total_tokens` counts the tokens that got gradients, and `rest` is from the `InputSums` of the others.
        """
        energy = self.energy.cpu()
        scale = 1.0
        if self._power != 1 and self._total_weight:
            scale = float(energy.sum()) / float(self._total_weight)
        H = pack_triangle(self.lower)
        tokens = self.tokens
        if rest and len(H):
            trace_per_token = max(float(self._ordinary_trace) / max(1, self.tokens), _LEAST_TRACE)
            H.add_(rest["hessian"].to(H.device), alpha=trace_per_token * int(rest["tokens"]))
            tokens += int(rest["tokens"])
        divisor = 2 * total_tokens * self._stands_for / scale
        return {
            **(self._holder.finish(divisor) if self._holder else {}),
            "hessian": H.div_(divisor),
            "shares": energy / energy.sum() if energy.sum() > 0 else energy + 1 / len(energy),
            "tokens": torch.tensor(tokens),
            "input_losses": self.input_losses.cpu() / (2 * total_tokens),
        }


class InputSums:
    """The running sum Σ u x xᵀ of a matrix's inputs, over tokens that get no gradients.

    The weight u is 1, but for tokens with a huge |x|, whose gradients are as much smaller. Those count as if their |x|²
    were `largest_input` times the median.
    """

    def __init__(self, columns: int, backend: Backend) -> None:
        self._backend = backend
        self._lower = torch.zeros(columns, columns, device=backend.device)
        self._tokens = 0

    def add(self, x: Tensor, weights: Tensor | None = None) -> None:
        """Add tokens with inputs x [..., columns]. Any `weights` [tokens] are further factors of u."""
        x = x.flatten(0, -2)
        squares = torch.linalg.vector_norm(x, dim=-1).square()
        u = (current_recipe().largest_input * _median_above_zero(squares) / squares).nan_to_num(1.0).clamp_max(1.0)
        if weights is not None:
            u = u * weights
        add_gram(self._lower, x * u.sqrt()[:, None], self._backend, may_round=True)
        self._tokens += len(x)

    def finish(self) -> Sums:
        """Return "hessian", a packed triangle with a trace of 1, and "tokens"."""
        trace = self._lower.diagonal().sum().clamp_min(torch.finfo(torch.float32).tiny)
        return {"hessian": pack_triangle(self._lower).div_(trace), "tokens": torch.tensor(self._tokens)}


def _median_above_zero(values: Tensor) -> Tensor:
    """Return the median of the values above zero, or zero without any. An image's tokens may have no weight."""
    ascending = values.sort().values
    middle = len(values) - 1 - (values > 0).sum() // 2
    return ascending.gather(0, middle.clamp_min(0)[None])[0]


class OutputHessian:
    """The running sum G = Σ g gᵀ / |g|² for each of a weight's tiles. Tokens count alike, or a few would decide it."""

    def __init__(self, weight: Weight, backend: Backend, holds_out: ValidationShape = NO_VALIDATION) -> None:
        self._sizes = row_tiles(weight)
        self.tiles = [Accumulator(1, size, backend, holds_out=holds_out) for size in self._sizes]

    def add(self, g: Tensor, places: Tensor | None = None) -> None:
        """Add tokens with output gradients g [..., rows], and these `places` [tokens] in the passes."""
        if not self.tiles:
            return
        g = g.reshape(-1, sum(self._sizes))
        norms = torch.linalg.vector_norm(g, dim=-1, keepdim=True)
        unit = g / norms.clamp_min(_GRADIENT_NOISE * norms.median() + 1e-30)
        for tile, part in zip(self.tiles, unit.split(self._sizes, dim=1), strict=True):
            tile.add_directions(part, places)


def row_tiles(weight: Weight) -> list[int]:
    """Return the sizes of the diagonal blocks of a weight's G, or an empty list where G would gain nothing.

    Gate and up have none, since the gate leaves the gradients of an MLP's channels all but uncorrelated. Embeddings
    and the head have too many rows.
    """
    has_input_group_to_itself = weight.input_group == weight.module
    is_expert_input = weight.stacked and not weight.writes_residual
    if not weight.writer or not has_input_group_to_itself or is_expert_input:
        return []
    rows = weight.shape[-2]
    count = -(-rows // current_recipe().tile_rows)
    return [rows * (tile + 1) // count - rows * tile // count for tile in range(count)]


def tied_sums(head: Sums, lookup: Sums, columns: int) -> Sums:
    """Return the sums of an embedding that is also the head. The Hessians add, and the shares mix by their traces."""
    lookup_hessian = lookup["hessian"].cpu()
    diagonal = torch.arange(1, columns + 1).cumsum(0) - 1
    head_trace = head["hessian"][diagonal].sum()
    lookup_trace = lookup_hessian[diagonal].sum()
    lookup_share = (lookup_trace / (head_trace + lookup_trace)).nan_to_num(0.5)
    return {
        "hessian": head["hessian"] + lookup_hessian,
        "shares": torch.lerp(head["shares"], lookup["shares"], lookup_share),
        "tokens": head["tokens"],
        "input_losses": head["input_losses"],
    }


@dataclass(frozen=True)
class Statistics:
    """The measured sums of an input group, not yet regularized: of its one matrix, or of a range of its experts."""

    #: [matrices, columns, columns]
    H: Tensor
    #: [matrices, rows]: each row's share of its matrix's gradient energy.
    shares: Tensor
    #: [matrices]: how many tokens each matrix saw.
    tokens: Tensor
    #: [matrices, blocks]: the KL that rounding the inputs to 8 bits adds, for each of `input_losses.BLOCKS`.
    input_losses: Tensor

    @property
    def magnitude(self) -> Tensor:
        """The mean diagonal [matrices], which regularizing divides out."""
        return self.H.diagonal(dim1=-2, dim2=-1).mean(-1)


# 2. Regularizing


class Shrinkage(NamedTuple):
    """How strongly a kind of matrix has its H and its G shrunk, as multiples of what their token counts suggest."""

    H: float = 1.0
    #: None says that G is not used.
    G: float | None = 1.0


def regularized_hessians(
    input_group: list[Weight],
    statistics: Statistics,
    pooled: Tensor | None = None,
    tiles: tuple[OutputLDL, ...] = (),
    rotation: Rotation = UNROTATED,
    strength: float = 1.0,
) -> "Hessians":
    """Regularize an input group's measured H, and work out how much each of its rows matters.

    `pooled` is the sum of the layer's Hessians, where `has_pooled_hessian`. `tiles` are the factors of G.
    """
    # Under `--rotate`, H is regularized in the source's basis. In the rotated one, a few massive channels are part of
    # every entry of the diagonal, and would set the damping of all.
    if pooled is not None:
        pooled = rotation.to_source_basis(pooled)
    H = rotation.to_source_basis(statistics.H)
    H = regularize(H, statistics.tokens, pooled, strength)
    H = rotation.from_source_basis(H)

    # Regularizing has divided out H's magnitude, so the rows' importance carries it.
    plain_importance = statistics.shares * statistics.magnitude[:, None]
    importance = plain_importance
    if tiles:
        importance = plain_importance * torch.cat([tile.discount for tile in tiles])

    measured_diagonal = statistics.H.diagonal(dim1=-2, dim2=-1)
    shares = _split_by_weight(statistics.shares, input_group)
    return Hessians(
        H=H,
        diagonal=statistics.H.new_ones(statistics.H.shape[:2]),
        importance=_split_by_weight(importance, input_group),
        tokens=statistics.tokens,
        is_pooled=pooled is not None,
        tiles=tiles,
        plain_importance=_split_by_weight(plain_importance, input_group),
        median_share=(measured_diagonal.median(-1).values / measured_diagonal.sum(-1)).nan_to_num(0.0),
        input_losses={name: of_rows.sum(1) @ statistics.input_losses for name, of_rows in shares.items()},
    )


def regularize(H: Tensor, tokens: Tensor, pooled: Tensor | None = None, strength: float = 1.0) -> Tensor:
    """Return a shrunk and damped copy of H [matrices, columns, columns], which was summed over `tokens` [matrices].

        H ← H / mean(diag H)
        r = 2 columns / tokens
        H ← (H + strength · r · pooled) / (1 + strength · r),  then r ← min(r, max_pooled_ratio)     with a pooled H
        H ← (1 − λ) H + λ diag(t) + damping · diag(H)      λ / (1 − λ) = strength · (r + least_ratio)
        t = c + flattening · (mean(c) − c)                 c = diag(H), cut off at its `usual_quantile`
        diag(H) ← max(diag(H), its largest / widest_range)

    The cut matters for massive channels, such as an attention sink's. They move together, so error feedback can cancel
    their errors almost wholly. Shrinking toward their own diagonal would make them look independent.

    The result has a mean diagonal of at most about 1, so that float32 serves whatever the scale of the gradients. A
    matrix that saw nothing gets the pooled H or the identity. It never gets zeros, which would erase its weights.
    """
    recipe = current_recipe()
    H = _normalized(H)
    ratio = 2 * H.shape[-1] / tokens.to(H.device)[:, None]
    if pooled is not None:
        H = torch.lerp(H, _normalized(pooled), _share(strength * ratio)[..., None])
        ratio = ratio.clamp_max(recipe.max_pooled_ratio)
    diagonal = H.diagonal(dim1=-2, dim2=-1)
    place = math.ceil(recipe.usual_quantile * H.shape[-1]) - 1
    cut = diagonal.sort().values[:, place, None]
    usual = diagonal.minimum(cut.where(cut > 0, 1.0))
    return _shrunk(H, usual, _share(strength * (ratio + recipe.least_ratio)), recipe.flattening)


def _shrunk(H: Tensor, usual: Tensor, shrinkage: Tensor, flattening: float) -> Tensor:
    """Move H in place by `shrinkage` [matrices, 1] toward a flattened diagonal `usual` [matrices, columns]."""
    recipe = current_recipe()
    mean = usual.mean(-1, keepdim=True)
    target = usual.lerp(mean.where(mean > 0, 1.0), flattening)
    diagonal = H.diagonal(dim1=-2, dim2=-1)
    new_diagonal = diagonal.lerp(target, shrinkage) + recipe.damping * diagonal
    H *= 1 - shrinkage[..., None]
    diagonal.copy_(new_diagonal.maximum(new_diagonal.amax(-1, keepdim=True) / recipe.widest_range))
    return H


def _share(odds: Tensor) -> Tensor:
    """Return odds / (1 + odds), which is 1 for infinite odds."""
    return 1 - 1 / (1 + odds)


def regularized_output_ldl(G: Statistics, strength: float) -> OutputLDL:
    """Regularize one tile of G, and factor it for error feedback along rows."""
    return OutputLDL.of(regularize_output(G.H, G.tokens, strength))


def _shrunk_output(G: Tensor, tokens: Tensor, strength: float) -> Tensor:
    """Shrink a copy of G as `regularize` does H, but without the cut, since a large gradient is no steadier."""
    recipe = current_recipe()
    G = _normalized(G)
    ratio = 2 * G.shape[-1] / tokens.to(G.device)[:, None]
    shrinkage = _share(strength * (ratio + recipe.least_ratio))
    return _shrunk(G, G.diagonal(dim1=-2, dim2=-1).clone(), shrinkage, recipe.output_flattening)


def regularize_output(G: Tensor, tokens: Tensor, strength: float = 1.0) -> Tensor:
    """Return a tile of G [1, rows, rows], shrunk toward its diagonal, and less so within blocks of `head_rows` rows.

    The gradients of queries and keys are correlated mostly within a head, so fewer tokens suffice there. If the mean
    squared correlation within blocks is r times that between blocks, a token counts r times within them.
    """
    regularized = _shrunk_output(G, tokens, strength)
    rows = G.shape[1]
    size = current_recipe().head_rows
    if rows <= size:
        return regularized
    blocks = [slice(first, first + size) for first in range(0, rows, size)]
    inverse_roots = G[0].diagonal().clamp_min(torch.finfo(G.dtype).tiny).rsqrt()
    squares = (G[0] * inverse_roots).mul_(inverse_roots[:, None]).square_().fill_diagonal_(0)
    inside = sum(squares[block, block].sum() for block in blocks)
    inside_count = sum(squares[block, block].numel() for block in blocks)
    ratio = (inside / (inside_count - rows)) / ((squares.sum() - inside) / (rows**2 - inside_count))
    worth = ratio.nan_to_num(1.0, 1.0, 1.0).clamp_min(1.0).cpu()
    within = _shrunk_output(G, worth * tokens, strength)
    # A smaller diagonal than either's could leave G indefinite.
    within[0].diagonal().copy_(regularized[0].diagonal().maximum(within[0].diagonal()))
    for block in blocks:
        regularized[:, block, block] = within[:, block, block]
    return regularized


def has_pooled_hessian(weight: Weight) -> bool:
    """Return whether a weight's H is shrunk toward the sum of its layer's.

    That holds for experts' gate and up projections. They all read the same residual stream, so the sum is a better
    guess than a diagonal.
    """
    return weight.stacked and not weight.writes_residual


def _normalized(H: Tensor) -> Tensor:
    return H / _mean_diagonal(H).clamp_min(torch.finfo(H.dtype).tiny)


def _mean_diagonal(H: Tensor) -> Tensor:
    return H.diagonal(dim1=-2, dim2=-1).mean(-1)[..., None, None]


def _split_by_weight(per_row: Tensor, input_group: list[Weight]) -> dict[str, Tensor]:
    parts = per_row.cpu().split([weight.shape[-2] for weight in input_group], dim=1)
    return {weight.name: part for weight, part in zip(input_group, parts, strict=True)}


# 3. Factoring


@dataclass(frozen=True)
class Hessians:
    """The regularized Hessians of an input group: of its one matrix, or of a range of its experts."""

    #: [matrices, columns, columns], or None without calibration.
    H: Tensor | None
    #: [matrices, columns]: the weight of each column's squared error, which stands in where H is None.
    diagonal: Tensor
    #: By weight [matrices, rows]: the KL that a unit of each row's e H eᵀ adds. It is empty without calibration.
    importance: dict[str, Tensor]
    #: [matrices]: how many tokens each matrix saw.
    tokens: Tensor
    #: Whether H was shrunk toward its layer's pooled Hessian.
    is_pooled: bool = False
    #: The factor of G for each tile of rows, where errors are fed back along rows. `importance` allows for that.
    tiles: tuple[OutputLDL, ...] = ()
    #: What `importance` would be without feedback along rows.
    plain_importance: dict[str, Tensor] = field(default_factory=dict)
    #: [matrices]: the median channel's share of the measured H's trace.
    median_share: Tensor | None = None
    #: By weight [blocks]: its share of `Statistics.input_losses`, summed over the matrices.
    input_losses: dict[str, Tensor] = field(default_factory=dict)
    # These are caches. Before Python 3.12, a cached property would let only one thread at a time factor.
    _ldls: dict[tuple[Basis | None, int, int, bool], BlockLDL] = field(default_factory=dict, init=False)
    _pivots: dict[Basis | None, Tensor] = field(default_factory=dict, init=False)

    @classmethod
    def unmeasured(cls, weight: Weight, matrices: int, probed: Tensor | None, device: torch.device) -> "Hessians":
        """Return diagonal Hessians for matrices without calibration: the probe's column weights, or else ones."""
        diagonal = torch.ones(matrices, weight.shape[-1]) if probed is None else probed
        return cls(None, diagonal.to(device), importance={}, tokens=torch.zeros(matrices, dtype=torch.long))

    def subset(self, chosen: list[int]) -> "Hessians":
        """Return the Hessians of some of the matrices."""
        if len(chosen) == len(self.tokens):
            return self
        index = torch.tensor(chosen)
        importance = {name: rows[index] for name, rows in self.importance.items()}
        H = None if self.H is None else self.H[index]
        return replace(self, H=H, diagonal=self.diagonal[index], importance=importance, tokens=self.tokens[index])

    def rescaled(self, columns: Tensor | None, rows: Mapping[str, Tensor]) -> "Hessians":
        """Return the Hessians of smoothed weights.

        Their columns were multiplied by s = `columns`, so Hᵢⱼ ← Hᵢⱼ / (sᵢ sⱼ). A weight's rows were divided by its
        entry in `rows`, so their importance grows by the square of that.
        """
        importance = dict(self.importance)
        for name in importance.keys() & rows.keys():
            importance[name] = importance[name] * rows[name] ** 2
        if columns is None:
            return replace(self, importance=importance)
        s = columns.to(self.diagonal.device)
        H = None if self.H is None else self.H.div(s).div_(s[:, None])
        return replace(self, H=H, diagonal=self.diagonal / s**2, importance=importance)

    def pivots(self, basis: Basis | None, precision: Precision = EXACT) -> Tensor:
        """Return D [matrices, columns] of H = Lᵀ D L: what a unit of error in each column costs after feedback."""
        if self.H is None:
            return self.diagonal
        if basis not in self._pivots:
            self._pivots[basis] = factor(basis.hessian(self.H) if basis else self.H, 1, precision).pivots
        return self._pivots[basis]

    def ldl(self, basis: Basis | None, group: int, vector_dim: int, dtype: torch.dtype, *, descends: bool) -> BlockLDL:
        """Factor H for GPTQ, whose matmuls are to be in `dtype`.

        The weights of an input group share the result, unless they differ in basis or group.
        """
        device = solver_device(self.diagonal.device)
        if self.H is None:
            # A rotated basis spreads each channel over many, so its columns count evenly.
            diagonal = torch.ones_like(self.diagonal) if basis else self.diagonal
            return BlockLDL.diagonal(diagonal.to(device))
        precision = BACKENDS[device.type](device).at(dtype).precision
        key = basis, group, vector_dim, descends
        if key not in self._ldls:
            self._ldls.clear()  # Each is about as large as H.
            H = basis.hessian(self.H) if basis else self.H
            self._ldls[key] = BlockLDL.of(H, group, device, vector_dim, precision, descends=descends)
        return self._ldls[key]

    def fallbacks(self, ldl: BlockLDL) -> list[str | None]:
        """Return, for each matrix, how its rounding departs from the full method, or None if it does not."""
        if self.H is None:
            return [None] * len(self.tokens)
        reasons: list[str | None] = []
        for tokens, failed in zip(self.tokens.tolist(), ldl.failed.tolist(), strict=True):
            if failed:
                reasons.append("its Hessian is not positive definite: rounded on the diagonal, without error feedback")
            elif 2 * tokens <= self.H.shape[-1]:
                cause = "too few tokens reached it" if tokens else "no token reached it"
                means = "the pooled Hessian of its layer" if self.is_pooled else "little or no error feedback"
                reasons.append(f"{cause}: rounded with {means}")
            else:
                reasons.append(None)
        return reasons


def expert_ranges(weight: Weight, elements: int) -> list[slice]:
    """Cut a stack into the ranges of experts whose Hessians are held together, given a batch of so many elements.

    All the projections of a layer's experts get the same ranges.
    """
    step = max(1, elements // max(weight.shape[-2:]) ** 2)
    return [slice(start, min(start + step, weight.matrices)) for start in range(0, weight.matrices, step)]
