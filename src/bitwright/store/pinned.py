"""Move bytes between files and a CUDA device, through small pinned buffers.

A whole tensor on the host would be fresh pages, to be faulted in and then copied again by the driver: 1.3 GB/s.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import torch
from torch import Tensor

PIECE_BYTES = 1 << 23

#: A read function fills a buffer from an offset in a file.
Read = Callable[[int, memoryview], None]


def flat_bytes(tensor: Tensor) -> Tensor:
    """Return a contiguous tensor's memory as a flat uint8 view."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def fill(tensor: Tensor, read: Read, start: int, readers: int) -> None:
    """Fill a tensor with a file's bytes from `start` on. Up to `readers` threads call `read` at once."""
    target = flat_bytes(tensor)
    # Each thread has its own current stream, and the tensor's memory may still be in use by work queued on this one.
    stream = torch.cuda.current_stream(tensor.device) if tensor.is_cuda else None

    def move(first: int) -> None:
        piece = target[first : first + PIECE_BYTES]
        buffer = _buffer(piece)
        read(start + first, buffer.numpy().data)
        with nullcontext() if stream is None else torch.cuda.stream(stream):
            piece.copy_(buffer)

    firsts = range(0, len(target), PIECE_BYTES)
    if readers > 1 and len(firsts) > 1:
        with ThreadPoolExecutor(readers) as pool:
            list(pool.map(move, firsts))
    else:
        for first in firsts:
            move(first)


def pieces(tensor: Tensor) -> Iterator[memoryview]:
    """Yield a tensor's bytes in order, a buffer at a time."""
    flat = flat_bytes(tensor.contiguous())
    if not len(flat):
        return
    for piece in flat.split(PIECE_BYTES):
        yield _buffer(piece).copy_(piece).numpy().data


def _buffer(piece: Tensor) -> Tensor:
    """Return a host buffer for a piece, pinned if the piece is on CUDA. Torch keeps freed ones for reuse."""
    return torch.empty(len(piece), dtype=torch.uint8, pin_memory=piece.is_cuda)
