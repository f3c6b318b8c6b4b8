"""Find the grid that weights are on already, as those of a quantization-aware checkpoint are.

With a fixed zero point, a group's extreme is one of the levels. With a free bias, its range is a whole number of steps.
Either way there are few possible scales. We rank them by how near the weights lie to their levels, and fit each.

Here w is [groups, group], and a scale, a bias or an error is [groups, 1]. Levels count from the zero point.
"""

import torch
from torch import Tensor

from bitwright.solver.grid import Grid, QuantizedTensor, reciprocal

#: Weights on a grid lie within this root mean square of it, in steps. Those that know nothing of it lie 0.29 away.
_MAX_DISTANCE = 0.2
#: A scale and a bias in bfloat16 move a weight by at most this share of its group's extreme.
_STORED_ERROR = 2.0**-6
#: This relative error is allowed for arithmetic in float32.
_ARITHMETIC_ERROR = 2.0**-21
#: At most this many of a group's possible scales are fitted.
_MAX_FITS = 16
#: This many groups are tried first, so that weights on no grid are ruled out cheaply.
_PROBE_GROUPS = 32
_PIECE_ELEMENTS = 1 << 17
#: A wide grid is first tried with this many steps, since most sources have four bits, and that search is cheaper.
_COARSE_STEPS = 16


def recover(W: Tensor, grid: Grid) -> QuantizedTensor | None:
    """Return W [..., columns] on `grid`, or None unless every group is on it but for the rounding of floats."""
    levels = torch.tensor(grid.levels or range(grid.maxq + 1)).float() - (grid.zero_point or 0)
    if grid.maxq > 2 * _COARSE_STEPS and grid.zero_point and (full := _at_full_range(W, grid)):
        return full
    extremes = levels[levels != 0]
    attempts = [extremes]
    if len(extremes) > 2 * _COARSE_STEPS:
        attempts.insert(0, extremes[extremes.abs() <= _COARSE_STEPS])

    groups = W.reshape(-1, grid.group)
    boundaries = list(range(_PROBE_GROUPS, len(groups), _PIECE_ELEMENTS // grid.group))
    pieces = []
    for piece in groups.tensor_split(boundaries):
        for possible_extremes in attempts:
            found = _recover_groups(piece.float(), grid, levels, possible_extremes)
            if found is not None:
                pieces.append(found[None])
                break
        else:
            return None
    return QuantizedTensor.join(pieces).map(lambda field: field.view(*W.shape[:-1], -1))


def _at_full_range(W: Tensor, grid: Grid) -> QuantizedTensor | None:
    """Return W on a symmetric grid if each group's extreme is exactly the last level, as in llama.cpp's Q8_0.

    That gives back the very codes and scales, without a search.
    """
    assert grid.zero_point
    top = grid.maxq - grid.zero_point
    w = W.float().unflatten(-1, (-1, grid.group))
    scales = grid.nearest_scales(w.abs().amax(-1, keepdim=True) / top)
    q = (w * reciprocal(scales)).round_().clamp_(-top, top)
    if not torch.equal(q * scales, w):
        return None
    codes = (q + grid.zero_point).to(torch.uint8).flatten(-2)
    return QuantizedTensor(codes, scales[..., 0], -grid.zero_point * scales[..., 0], grid.levels)


def _recover_groups(w: Tensor, grid: Grid, levels: Tensor, extremes: Tensor) -> QuantizedTensor | None:
    """Return groups w on the grid, given that the extreme of each is at one of the levels in `extremes`, or None."""
    has_free_bias = grid.zero_point is None
    least_step = levels.diff().min()
    extreme = w.gather(1, w.abs().argmax(1, keepdim=True))
    origin = w.amin(1, keepdim=True) if has_free_bias else torch.zeros_like(extreme)
    x = w - origin
    reach = x.amax(1, keepdim=True) if has_free_bias else extreme
    candidates = _rank_scales(x, reach, grid, levels, extremes)
    if candidates is None:
        return None

    noise = _float_error(w, x if has_free_bias else origin)
    best_error = _STORED_ERROR * extreme.abs() + grid.scale_format().least
    best = torch.zeros(len(w), grid.group + 2)  # Each row holds a group's levels, its scale and its bias.
    found = torch.zeros(len(w), dtype=torch.bool)
    pending = torch.arange(len(w))
    for candidate in candidates.split(1, 1):
        weights = w[pending]
        q = _nearest_levels(x[pending] * reciprocal(candidate[pending]), levels, grid)
        scale, bias = _refit(weights, q, candidate[pending], origin[pending], has_free_bias=has_free_bias)
        tolerance = noise[pending].minimum(_MAX_DISTANCE * least_step * scale.abs())
        is_on_grid = _rms(weights - q * scale - bias) <= tolerance

        q, scale, bias = _make_storable(q, scale, bias, grid)
        error = _rms(weights - q * scale - bias)
        better = (is_on_grid & (error < best_error[pending]))[:, 0]
        improved = pending[better]
        best[improved] = torch.cat([q, scale, bias], 1)[better]
        best_error[improved] = error[better]
        found[improved] = True

        # A group is done once its stored grid is as close as the source's own floats allow.
        pending = pending[~found[pending] | (best_error > noise)[pending, 0]]
        if not len(pending):
            break
    if not found.all():
        return None

    q, scale, bias = best.split([grid.group, 1, 1], 1)
    codes = torch.bucketize(q.contiguous(), levels).to(torch.uint8)
    return QuantizedTensor(codes, scale.contiguous(), bias - (grid.zero_point or 0) * scale, grid.levels)


def _rank_scales(x: Tensor, reach: Tensor, grid: Grid, levels: Tensor, extremes: Tensor) -> Tensor | None:
    """Return the likeliest of the scales reach / extremes for each group of x, best first [groups, _MAX_FITS].

    Return None if some group lies near the levels of none of its scales.
    """
    scales = reach / extremes
    if not grid.signed:
        scales = scales.abs()
    at_once = max(1, _PIECE_ELEMENTS // x.numel())
    parts = []
    for inverse_scales in reciprocal(scales).T.split(at_once):
        scaled = x * inverse_scales[..., None]
        parts.append(_rms(scaled.sub_(_nearest_levels(scaled, levels, grid))))
    distances = torch.cat(parts)[..., 0].T / levels.diff().min()
    if not (distances.amin(1) < _MAX_DISTANCE).all():
        return None
    # Of grids that fit alike, the coarsest comes first.
    ranking = (distances + 1e-5 * extremes.abs()).argsort(dim=1, stable=True)
    return scales.gather(1, ranking[:, :_MAX_FITS])


def _rms(x: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return norms.mul_(x.shape[-1] ** -0.5)


def _nearest_levels(x: Tensor, levels: Tensor, grid: Grid) -> Tensor:
    if grid.levels:
        boundaries = (levels[1:] + levels[:-1]) / 2
        return levels[torch.bucketize(x.contiguous(), boundaries)]
    return x.round().clamp_(float(levels[0]), float(levels[-1]))


def _float_error(w: Tensor, product: Tensor) -> Tensor:
    """Return the most that each group can have lost when it was rounded to a float type that holds all of w.

    Where a bias was added, the `product` of scale and code may have been rounded before that.
    """
    exact_types = [torch.finfo(dtype) for dtype in (torch.bfloat16, torch.float16) if w.to(dtype).float().equal(w)]
    relative = _ARITHMETIC_ERROR
    least = 0.0
    if exact_types:  # If both hold w, take the coarser mantissa of bfloat16 and the coarser subnormals of float16.
        relative = exact_types[0].eps / 2
        least = exact_types[-1].tiny * exact_types[-1].eps
    return relative * (_rms(w) + _rms(product)) + least


def _refit(w: Tensor, q: Tensor, scale: Tensor, bias: Tensor, *, has_free_bias: bool) -> tuple[Tensor, Tensor]:
    """Return the least-squares scale and bias for w ≈ scale · q + bias.

    They are found as corrections to the given ones, so that a scale and a bias that are exact stay so.
    """
    error = w - q * scale - bias
    intercept = float(has_free_bias)  # With a fixed zero point the fit has none, so the means count as zero.
    mean_q = q.mean(1, keepdim=True) * intercept
    centred = q - mean_q
    scale_change = (error * centred).sum(1, keepdim=True) * reciprocal(centred.square().sum(1, keepdim=True))
    bias_change = (error.mean(1, keepdim=True) - scale_change * mean_q) * intercept
    return scale + scale_change, bias + bias_change


def _make_storable(q: Tensor, scale: Tensor, bias: Tensor, grid: Grid) -> tuple[Tensor, Tensor, Tensor]:
    """Return levels, a scale and a bias that the grid can store, for nearly the same weights.

    With a free bias, code 0 may be any level at or beyond either end of the group, with a negative scale at the upper
    end. This takes the one whose value is stored best.
    """
    stored_scale = grid.nearest_scales(scale)
    if grid.zero_point is not None:
        return q, stored_scale, bias
    bias = bias + (scale - stored_scale) * q.mean(1, keepdim=True)

    span = q.amax(1, keepdim=True)
    spare_codes = torch.arange(min(grid.maxq + 1.0, _COARSE_STEPS)).minimum(grid.maxq - span)
    origins = torch.cat([-spare_codes, span + spare_codes], 1)
    biases = bias + origins * stored_scale
    origin = origins.gather(1, (grid.nearest_scales(biases) - biases).abs().argmin(1, keepdim=True))
    stored_bias = grid.nearest_scales(bias + origin * stored_scale)
    signed_scale = stored_scale.where(origin <= 0, -stored_scale)

    # A constant group has no use for its scale, which can then hold what its bias cannot, with every code 1.
    varies = span > 0
    remainder = grid.nearest_scales(bias - stored_bias)
    return (q - origin).abs().where(varies, 1.0), signed_scale.where(varies, remainder), stored_bias
