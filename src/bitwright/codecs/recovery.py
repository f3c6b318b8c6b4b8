"""Find the grid that weights are on already, as those of a quantization-aware checkpoint are.

A group's extreme is one of the levels, or with a free bias its range is a whole number of steps. That leaves few
possible scales, which are ranked by how near the weights lie to their levels, and fitted in turn.
"""

import torch
from torch import Tensor

from bitwright.solver.grid import Grid, QuantizedTensor, reciprocal

_NEAR = 0.2  # root mean square, in steps. Weights that know nothing of a grid lie 0.29 from it.
_STORED_ERROR = 2.0**-6  # of a group's extreme: the most that a scale and a bias in bfloat16 move a weight
_ARITHMETIC_ERROR = 2.0**-21
_FITS = 16
_PROBE_GROUPS = 32
_PIECE_ELEMENTS = 1 << 17
_COARSE = 16  # steps: a wide grid is first tried as a 4-bit one, which most sources are and which is cheaper


def recover(W: Tensor, grid: Grid) -> QuantizedTensor | None:
    """W [..., columns] on `grid`, if every group is on it but for the rounding of floats."""
    levels = torch.tensor(grid.levels or range(grid.top + 1)).float() - (grid.zero_point or 0)
    places, groups, pieces = levels[levels != 0], W.reshape(-1, grid.group), []
    tries = [places[places.abs() <= _COARSE], places] if len(places) > 2 * _COARSE else [places]
    for piece in groups.tensor_split(list(range(_PROBE_GROUPS, len(groups), _PIECE_ELEMENTS // grid.group))):
        found = next(filter(None, (_recover_groups(piece.float(), grid, levels, own) for own in tries)), None)
        if found is None:
            return None
        pieces.append(found[None])
    return QuantizedTensor.join(pieces).map(lambda field: field.view(*W.shape[:-1], -1))


def _recover_groups(w: Tensor, grid: Grid, levels: Tensor, places: Tensor) -> QuantizedTensor | None:
    """For groups [count, group] whose extreme is at one of `places` among the `levels`."""
    gap, extreme = levels.diff().min(), w.gather(1, w.abs().argmax(1, keepdim=True))
    origin = w.amin(1, keepdim=True) if grid.zero_point is None else torch.zeros_like(extreme)
    x = w - origin
    scales = (x.amax(1, keepdim=True) if grid.zero_point is None else extreme) / places
    scales = scales if grid.signed else scales.abs()
    each = (x * inverse[..., None] for inverse in reciprocal(scales).T.split(max(1, _PIECE_ELEMENTS // x.numel())))
    distances = torch.cat([_rms(steps.sub_(_nearest(steps, levels, grid))) for steps in each])[..., 0].T / gap
    if not (distances.amin(1) < _NEAR).all():
        return None

    # Of grids that fit alike, the coarsest comes first.
    ranked = scales.gather(1, (distances + 1e-5 * places.abs()).argsort(dim=1, stable=True)[:, :_FITS])
    noise = _float_error(w, x if grid.zero_point is None else origin)
    errors = _STORED_ERROR * extreme.abs() + grid.storage().least
    best, found, left = torch.zeros(len(w), grid.group + 2), torch.zeros(len(w), dtype=torch.bool), torch.arange(len(w))
    for scale in ranked.split(1, 1):
        q = _nearest(x[left] * reciprocal(scale[left]), levels, grid)
        slope, bias = _regress(w[left], q, scale[left], origin[left], free=grid.zero_point is None)
        on_grid = _rms(w[left] - q * slope - bias) <= noise[left].minimum(_NEAR * gap * slope.abs())
        q, slope, bias = _stored(q, slope, bias, grid)
        error = _rms(w[left] - q * slope - bias)
        better = (on_grid & (error < errors[left]))[:, 0]
        rows = left[better]
        best[rows], errors[rows], found[rows] = torch.cat([q, slope, bias], 1)[better], error[better], True
        left = left[~found[left] | (errors > noise)[left, 0]]
        if not len(left):
            break
    q, slope, bias = best.split([grid.group, 1, 1], 1)
    codes, biases = torch.bucketize(q.contiguous(), levels).to(torch.uint8), bias - (grid.zero_point or 0) * slope
    return QuantizedTensor(codes, slope.contiguous(), biases, grid.levels) if found.all() else None


def _rms(x: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return norms.mul_(x.shape[-1] ** -0.5)


def _nearest(x: Tensor, levels: Tensor, grid: Grid) -> Tensor:
    if grid.levels:
        return levels[torch.bucketize(x.contiguous(), (levels[1:] + levels[:-1]) / 2)]
    return x.round().clamp_(float(levels[0]), float(levels[-1]))


def _float_error(w: Tensor, product: Tensor) -> Tensor:
    """The most that each group lost to the narrowest float that holds them all.

    Where a bias was added, the `product` of scale and code may have been rounded before that.
    """
    held = [torch.finfo(dtype) for dtype in (torch.bfloat16, torch.float16) if w.to(dtype).float().equal(w)]
    relative, least = (held[0].eps / 2, held[-1].tiny * held[-1].eps) if held else (_ARITHMETIC_ERROR, 0.0)
    return relative * (_rms(w) + _rms(product)) + least


def _regress(w: Tensor, q: Tensor, scale: Tensor, bias: Tensor, *, free: bool) -> tuple[Tensor, Tensor]:
    """Least squares as a correction, so that a scale and a bias that are exact stay so."""
    error, mean = w - q * scale - bias, q.mean(1, keepdim=True) * free
    tilt = (error * (q - mean)).sum(1, keepdim=True) * reciprocal((q - mean).square().sum(1, keepdim=True))
    return scale + tilt, bias + (error.mean(1, keepdim=True) - tilt * mean) * free


def _stored(q: Tensor, scale: Tensor, bias: Tensor, grid: Grid) -> tuple[Tensor, Tensor, Tensor]:
    """Where the bias is free, code 0 may be any level at or beyond either end. Take the one that is stored best."""
    if grid.zero_point is not None:
        return q, grid.store(scale), bias
    span, stored = q.amax(1, keepdim=True), grid.store(scale)
    bias = bias + (scale - stored) * q.mean(1, keepdim=True)
    spare = torch.arange(min(grid.top + 1.0, _COARSE)).minimum(grid.top - span)
    firsts = torch.cat([-spare, span + spare], 1)
    biases = bias + firsts * stored
    first = firsts.gather(1, (grid.store(biases) - biases).abs().argmin(1, keepdim=True))
    kept = grid.store(bias + first * stored)
    # A constant has no use for its scale, which can then hold what its bias cannot.
    scale = stored.where(first <= 0, -stored).where(span > 0, grid.store(bias - kept))
    return (q - first).abs().where(span > 0, 1.0), scale, kept
