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

_STRIP = 128  # So many queries are taken at a time, so that little above the diagonal is computed.
_NEGLIGIBLE = 1e-20  # A smaller probability would give subnormal products, which a CPU takes far longer over.


class MatmulAttention(TorchFunctionMode):
    """Stands in for `scaled_dot_product_attention` in this thread."""

    def __torch_function__(self, func: Callable[..., Any], _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is nn.functional.scaled_dot_product_attention and len(args) == 3 and args[0].dim() == 4:
            query, key, value = args
            scale = query.shape[-1] ** -0.5 if kwargs.get("scale") is None else kwargs["scale"]
            if _is_one_step(*args, **kwargs):
                rows = query.unflatten(1, (key.shape[1], -1))[:, :, :, 0] * scale
                # The other order of the product would transpose a copy of the cache.
                p = torch.threshold_((key @ rows.mT).mT.softmax(-1), _NEGLIGIBLE, 0.0)
                return (p @ value).flatten(1, 2)[:, :, None]
            if _is_plain(*args, **kwargs):
                if query.shape[2] <= LONGEST:
                    return _Attention.apply(query, key, value, scale)
                if key.shape == value.shape:  # Torch's fused kernel takes these, and skips what the mask hides.
                    return func(*args, **kwargs)
            long = query.shape[2] > LONGEST and query.shape[:3].numel() * key.shape[2] > SCORES
            if long and not torch.is_grad_enabled():
                return _in_strips(*args, **kwargs)
        if func is torch.matmul and not kwargs and _shares_keys(*args):
            return (args[0].flatten(1, 2) @ args[1][:, 0]).unflatten(1, args[0].shape[1:3])
        return func(*args, **kwargs)


def _shares_keys(queries: Tensor, keys: Tensor) -> bool:
    """Return whether a matmul has one set of keys for many of queries, as an indexer's does.

    Torch would copy the keys for each.
    """
    return queries.dim() == keys.dim() == 4 and keys.shape[1] == 1 < queries.shape[1]


def _in_strips(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, is_causal: bool = False, **options: Any
) -> Tensor:
    """Call torch's attention on one strip of queries and one head of keys at a time, so that few scores exist."""
    windows, heads, length, _ = query.shape
    sharing = heads // key.shape[1]
    output = value.new_empty(windows, length, heads, value.shape[-1]).transpose(1, 2)
    rows = max(1, SCORES // (windows * sharing * key.shape[2]))
    positions = torch.arange(length, device=query.device)
    for start in range(0, length, rows):
        strip = slice(start, start + rows)
        seen = slice(min(length, strip.stop) if is_causal else None)
        mask = positions[strip, None] >= positions[seen] if is_causal else None
        for key_head in range(key.shape[1]):
            group = slice(key_head * sharing, (key_head + 1) * sharing)
            keys = slice(None), slice(key_head, key_head + 1), seen
            if attn_mask is not None:
                mask = attn_mask.expand(windows, heads, length, -1)[:, group, strip]
            output[:, group, strip] = nn.functional.scaled_dot_product_attention(
                query[:, group, strip], key[keys], value[keys], mask, **options
            )
    return output


def _is_one_step(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> bool:
    """Return whether each row has one new token, which sees all of the cache, on a CPU.

    Heads that share keys can then read them once.
    """
    masked = options.get("is_causal") or options.get("attn_mask") is not None or options.get("dropout_p")
    return bool(query.is_cpu and query.shape[2] == 1 and key.shape[:3] == value.shape[:3] and not masked)


def _is_plain(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> bool:
    """Return whether this is causal attention on a CPU, with no other mask."""
    causal = options.get("is_causal") and options.get("attn_mask") is None and not options.get("dropout_p")
    shapes = key.shape[:3] == value.shape[:3] and query.shape[::2] == key.shape[::2]
    return bool(causal and shapes and query.is_cpu)


class _Attention(torch.autograd.Function):
    """Causal attention by plain matmuls.

    The queries that share a head of keys make one matrix, in which each position has a row for each of them.
    """

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        windows, heads, length, _ = query.shape
        sharing = heads // key.shape[1]
        output = value.new_empty(windows, length, heads, value.shape[-1]).transpose(1, 2)
        mask = query.new_full((_STRIP, _STRIP), -torch.inf).triu(1).repeat_interleave(sharing, 0)
        ctx.strips = []
        ctx.scale = scale
        for window, strip in _strips(windows, length):
            size = strip.stop - strip.start
            q = _rows(query[window, :, strip], sharing) * scale
            scores = q @ key[window, :, : strip.stop].mT
            scores[..., strip] += mask[: size * sharing, :size]
            p = torch.threshold_(scores.softmax(-1), _NEGLIGIBLE, 0.0)
            _put(output[window, :, strip], p @ value[window, :, : strip.stop])
            if any(ctx.needs_input_grad):
                ctx.strips.append((q, p))
        ctx.save_for_backward(query, key, value, output)
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        query, key, value, output = ctx.saved_tensors
        (gradient,) = gradients
        sharing = query.shape[1] // key.shape[1]
        means = (gradient * output).sum(-1, keepdim=True)
        dq = torch.empty_like(query)
        dk = key.new_zeros(key.shape)
        dv = value.new_zeros(value.shape)
        for (window, strip), (q, p) in zip(_strips(len(query), query.shape[2]), ctx.strips, strict=True):
            seen = window, slice(None), slice(strip.stop)
            g = _rows(gradient[window, :, strip], sharing)
            dscores = (g @ value[seen].mT).sub_(_rows(means[window, :, strip], sharing)).mul_(p)
            dv[seen].add_(p.mT @ g)
            dk[seen].add_(dscores.mT @ q)
            _put(dq[window, :, strip], (dscores @ key[seen]).mul_(ctx.scale))
        return dq, dk, dv, None


def _strips(windows: int, length: int) -> list[tuple[int, slice]]:
    return [
        (window, slice(start, min(length, start + _STRIP)))
        for window in range(windows)
        for start in range(0, length, _STRIP)
    ]


def _rows(strip: Tensor, sharing: int) -> Tensor:
    """Rearrange [heads, positions, width] as [heads of keys, positions · sharing, width]."""
    rows: Tensor = strip.unflatten(0, (-1, sharing)).transpose(1, 2).flatten(1, 2)
    return rows


def _put(strip: Tensor, rows: Tensor) -> None:
    """Undo `_rows`, and write the result into `strip`."""
    strip.unflatten(0, (len(rows), -1)).copy_(rows.unflatten(1, (strip.shape[1], -1)).transpose(1, 2))
