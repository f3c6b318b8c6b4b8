"""Attention, a strip of queries at a time.

On a CPU, plain matmuls take short causal windows over twice as fast as torch's own kernel. On long ones, torch holds
every score at once unless a fused kernel takes the shapes and the mask.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

#: Every window's probabilities are kept for the backward pass, so long ones are left to torch.
LONGEST = 512
#: The scores that a long window holds at once.
SCORES = 1 << 24

_STRIP = 128  # queries at a time, so that little above the diagonal is computed
_NEGLIGIBLE = 1e-20  # a smaller probability would give subnormal products, which a CPU takes far longer over


class MatmulAttention(TorchFunctionMode):
    """Stands in for `scaled_dot_product_attention` in this thread."""

    def __torch_function__(self, func: Callable[..., Any], _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is nn.functional.scaled_dot_product_attention and len(args) == 3 and args[0].dim() == 4:
            query, key, value = args
            scale = query.shape[-1] ** -0.5 if kwargs.get("scale") is None else kwargs["scale"]
            if _is_one_step(*args, **kwargs):
                rows = query.unflatten(1, (key.shape[1], -1))[:, :, :, 0] * scale
                p = torch.threshold_((rows @ key.mT).softmax(-1), _NEGLIGIBLE, 0.0)
                return (p @ value).flatten(1, 2)[:, :, None]
            if _is_plain(*args, **kwargs):
                return _Attention.apply(query, key, value, scale)
            long = query.shape[2] > LONGEST and query.shape[:3].numel() * key.shape[2] > SCORES
            if long and not torch.is_grad_enabled():
                return _in_strips(*args, **kwargs)
        if func is torch.matmul and not kwargs and _shares_keys(*args):
            return (args[0].flatten(1, 2) @ args[1][:, 0]).unflatten(1, args[0].shape[1:3])
        return func(*args, **kwargs)


def _shares_keys(queries: Tensor, keys: Tensor) -> bool:
    """As an indexer's positions do. Torch would copy the keys for each."""
    return queries.dim() == keys.dim() == 4 and keys.shape[1] == 1 < queries.shape[1]


def _in_strips(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, is_causal: bool = False, **options: Any
) -> Tensor:
    (windows, heads, length, _), sharing = query.shape, query.shape[1] // key.shape[1]
    output = value.new_empty(windows, length, heads, value.shape[-1]).transpose(1, 2)
    rows, places = max(1, SCORES // (windows * sharing * key.shape[2])), torch.arange(length, device=query.device)
    for start in range(0, length, rows):
        own = slice(start, start + rows)
        seen = slice(min(length, own.stop) if is_causal else None)
        mask = places[own, None] >= places[seen] if is_causal else None
        for shared in range(key.shape[1]):
            group, keys = (
                slice(shared * sharing, (shared + 1) * sharing),
                (slice(None), slice(shared, shared + 1), seen),
            )
            if attn_mask is not None:
                mask = attn_mask.expand(windows, heads, length, -1)[:, group, own]
            output[:, group, own] = nn.functional.scaled_dot_product_attention(
                query[:, group, own], key[keys], value[keys], mask, **options
            )
    return output


def _is_one_step(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> bool:
    """One new token for each row, which sees all of the cache. Heads that share keys then read them once."""
    masked = options.get("is_causal") or options.get("attn_mask") is not None or options.get("dropout_p")
    return bool(query.is_cpu and query.shape[2] == 1 and key.shape[:3] == value.shape[:3] and not masked)


def _is_plain(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> bool:
    causal = options.get("is_causal") and options.get("attn_mask") is None and not options.get("dropout_p")
    shapes = key.shape[:3] == value.shape[:3] and query.shape[::2] == key.shape[::2]
    return bool(causal and shapes and query.is_cpu and query.shape[2] <= LONGEST)


class _Attention(torch.autograd.Function):
    """The queries that share a head of keys make one matrix, in which each position has a row for each of them."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        (windows, heads, length, _), sharing = query.shape, query.shape[1] // key.shape[1]
        output = value.new_empty(windows, length, heads, value.shape[-1]).transpose(1, 2)
        mask = query.new_full((_STRIP, _STRIP), -torch.inf).triu(1).repeat_interleave(sharing, 0)
        ctx.strips, ctx.scale = [], scale
        for window, own in _strips(windows, length):
            size, q = own.stop - own.start, _rows(query[window, :, own], sharing) * scale
            scores = q @ key[window, :, : own.stop].mT
            scores[..., own] += mask[: size * sharing, :size]
            p = torch.threshold_(scores.softmax(-1), _NEGLIGIBLE, 0.0)
            _put(output[window, :, own], p @ value[window, :, : own.stop])
            if any(ctx.needs_input_grad):
                ctx.strips.append((q, p))
        ctx.save_for_backward(query, key, value, output)
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        (query, key, value, output), (gradient,) = ctx.saved_tensors, gradients
        sharing, means = query.shape[1] // key.shape[1], (gradient * output).sum(-1, keepdim=True)
        dq, dk, dv = torch.empty_like(query), key.new_zeros(key.shape), value.new_zeros(value.shape)
        for (window, own), (q, p) in zip(_strips(len(query), query.shape[2]), ctx.strips, strict=True):
            seen, g = (window, slice(None), slice(own.stop)), _rows(gradient[window, :, own], sharing)
            dscores = (g @ value[seen].mT).sub_(_rows(means[window, :, own], sharing)).mul_(p)
            dv[seen].add_(p.mT @ g)
            dk[seen].add_(dscores.mT @ q)
            _put(dq[window, :, own], (dscores @ key[seen]).mul_(ctx.scale))
        return dq, dk, dv, None


def _strips(windows: int, length: int) -> list[tuple[int, slice]]:
    return [
        (w, slice(start, min(length, start + _STRIP))) for w in range(windows) for start in range(0, length, _STRIP)
    ]


def _rows(strip: Tensor, sharing: int) -> Tensor:
    """From [heads, positions, width] to [heads of keys, positions · sharing, width]."""
    rows: Tensor = strip.unflatten(0, (-1, sharing)).transpose(1, 2).flatten(1, 2)
    return rows


def _put(strip: Tensor, rows: Tensor) -> None:
    """The reverse of `_rows`."""
    strip.unflatten(0, (len(rows), -1)).copy_(rows.unflatten(1, (strip.shape[1], -1)).transpose(1, 2))
