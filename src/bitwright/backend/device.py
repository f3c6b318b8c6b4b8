"""What differs between kinds of device: their memory, dtypes, batch sizes and kernels."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import psutil
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from bitwright.backend.matmul import fast_matmul, has_instruction, true_float32
from bitwright.backend.memory import release_memory, total_memory
from bitwright.backend.precision import Precision
from bitwright.errors import BitwrightError

CPU = torch.device("cpu")
#: A GPU with less of its memory free is left to the programs that are using it.
LEAST_FREE_SHARE = 0.5

_LEAST_TOKENS, _LEAST_ELEMENTS, _LEAST_LOGITS = 512, 1 << 20, 2_000_000
_CACHED_ELEMENTS = 1 << 18
#: In lower case. The second is that of cuBLAS and cuSOLVER, and the third that of cuDNN.
_OUT_OF_MEMORY_TEXTS = ("out of memory", "_status_alloc_failed", "device_allocation_failed")


@dataclass
class BatchSizes:
    """How much is done at once. All the parts of a job share one, so that halving it reaches them all."""

    #: Through a block or an expert.
    tokens: int = 2048
    #: Of the weights, or of their Hessians, that are loaded or solved together.
    elements: int = 1 << 22
    logits: int = 8_000_000
    #: The columns of a symmetric product that are computed together.
    strip: int = 128
    #: The bytes that matrices of several layers may take, so that they are rounded in the same launches.
    room: int = 0

    def halve(self) -> bool:
        """Returns whether any could be."""
        before = replace(self)
        self.tokens, self.logits = max(_LEAST_TOKENS, self.tokens // 2), max(_LEAST_LOGITS, self.logits // 2)
        self.elements = max(_LEAST_ELEMENTS, self.elements // 2)
        self.room = self.room // 2 if self.elements > _LEAST_ELEMENTS else 0
        return self != before


@dataclass(frozen=True)
class Backend:
    """A CPU. The other kinds override what differs."""

    device: torch.device = CPU
    batches: BatchSizes = field(default_factory=BatchSizes)
    precision: Precision = field(default_factory=Precision)
    #: Whether its number was chosen for a user who named none, so that a job may take the other GPUs too.
    auto_selected: bool = False

    #: Whether the solver's kernel runs on it, and whether it has a memory apart from the host's.
    has_kernel: ClassVar[bool] = True
    discrete: ClassVar[bool] = False
    has_eigh: ClassVar[bool] = True
    #: Whether starting a small operation costs more than doing it.
    slow_to_launch: ClassVar[bool] = False

    @staticmethod
    def count() -> int:
        return 1

    def total_memory(self) -> int:
        return total_memory()

    def free_memory(self) -> int:
        """What a job could get. On a host that includes swap, and what other programs would lose to it."""
        return self.total_memory() + int(psutil.swap_memory().free)

    def has_bfloat16(self) -> bool:
        """Whether it multiplies faster in that than in float32."""
        return has_instruction("avx512_bf16") or has_instruction("amx_bf16")

    def largest_batches(self, memory: int) -> BatchSizes:
        """On a CPU, larger ones would only leave the caches."""
        return BatchSizes()

    def runs(self, tokens: int) -> list[int]:
        """How many of an expert's tokens go through it at a time."""
        whole, rest = divmod(tokens, self.batches.tokens)
        return [self.batches.tokens] * whole + [rest] * bool(rest)

    def cached_rows(self, x: Tensor) -> list[slice]:
        """Runs of x's rows that stay in the cache through several passes over them."""
        step = len(x) if self.slow_to_launch else max(1, _CACHED_ELEMENTS // x.shape[1])
        return [slice(first, first + step) for first in range(0, len(x), step)]

    def computing(self) -> AbstractContextManager[object]:
        """The settings under which all work on it is done."""
        return fast_matmul()

    def differentiating(self) -> AbstractContextManager[object]:
        """Those under which gradients come out the same every time."""
        return nullcontext()

    def release(self) -> None:
        release_memory(0)

    def at(self, dtype: torch.dtype) -> Self:
        return replace(self, precision=Precision(dtype, dtype == torch.float32 or self.has_bfloat16()))


class Cuda(Backend):
    discrete = slow_to_launch = True

    @staticmethod
    def count() -> int:
        return torch.cuda.device_count() if torch.cuda.is_available() else 0  # it counts those with too old a driver

    def total_memory(self) -> int:
        return int(torch.cuda.get_device_properties(self.device).total_memory)

    def free_memory(self) -> int:
        self.release()
        try:
            return torch.cuda.mem_get_info(self.device)[0]
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            return 0  # there is not even room for this process's context

    def has_bfloat16(self) -> bool:
        return torch.cuda.get_device_capability(self.device)[0] >= 8

    def largest_batches(self, memory: int) -> BatchSizes:
        elements = max(BatchSizes.elements, 1 << (memory // 256).bit_length() - 1)
        return BatchSizes(8192, elements, max(BatchSizes.logits, elements // 2), 1024, memory * 7 // 10)

    @contextmanager
    def computing(self) -> Iterator[None]:
        """Turn off TF32, which is too coarse to factor a Hessian in, and work on the default stream.

        cuDNN uses TF32 for convolutions by default, and the caller's program may have allowed it for matmuls. Helper
        threads start on the default stream, so on any other their copies would not be ordered with this thread's work.
        """
        matmul = torch.backends.cuda.matmul
        cudnn: Any = torch.backends.cudnn
        with ExitStack() as stack:
            stack.enter_context(true_float32(matmul, cudnn.conv, cudnn.rnn))
            reduction = "allow_bf16_reduced_precision_reduction"
            stack.callback(setattr, matmul, reduction, getattr(matmul, reduction))
            setattr(matmul, reduction, False)
            if torch.cuda.is_initialized():  # otherwise the caller cannot have entered a stream
                stack.enter_context(self._on_default_stream())
            stack.enter_context(super().computing())
            yield

    @contextmanager
    def _on_default_stream(self) -> Iterator[None]:
        callers = torch.cuda.current_stream(self.device)
        default = torch.cuda.default_stream(self.device)
        default.wait_stream(callers)
        try:
            with torch.cuda.stream(default):
                yield
        finally:
            callers.wait_stream(default)

    def differentiating(self) -> AbstractContextManager[object]:
        """The fused kernels of attention add up gradients in any order."""
        return sdpa_kernel(SDPBackend.MATH)

    def release(self) -> None:
        torch.cuda.empty_cache()


class Mps(Backend):
    has_kernel = has_eigh = False
    slow_to_launch = True

    @staticmethod
    def count() -> int:
        return int(torch.backends.mps.is_available())

    def total_memory(self) -> int:
        return torch.mps.recommended_max_memory()

    def free_memory(self) -> int:
        return self.total_memory() - torch.mps.current_allocated_memory()

    def has_bfloat16(self) -> bool:
        return False

    def largest_batches(self, memory: int) -> BatchSizes:
        return BatchSizes(4096, logits=32_000_000, strip=1024)

    def runs(self, tokens: int) -> list[int]:
        """Powers of two, since it keeps a compiled graph for every shape that it has met."""
        whole, rest = divmod(tokens, self.batches.tokens)
        return [self.batches.tokens] * whole + [1 << bit for bit in range(rest.bit_length()) if rest >> bit & 1]

    def release(self) -> None:
        torch.mps.empty_cache()


#: By torch's name, the fastest first.
BACKENDS: dict[str, type[Backend]] = {"cuda": Cuda, "mps": Mps, "cpu": Backend}


def find_backend(name: str) -> Backend:
    counts = {kind: backend.count() for kind, backend in BACKENDS.items()}
    kind, _, index = (next(filter(counts.get, counts)) if name == "auto" else name).partition(":")
    if not (index or "0").isdecimal() or int(index or 0) >= counts.get(kind, 0):
        usable = ", ".join(filter(counts.get, counts))
        raise BitwrightError(f"There is no device {name!r} here. Use --device with one of: auto, {usable}.")
    if kind == "cuda" and not index and counts[kind] > 1:
        return _least_busy_gpu(BACKENDS[kind](torch.device(kind)))
    return BACKENDS[kind](torch.device(name if index and kind == "cuda" else kind))


def free_shares(backend: Backend) -> Iterator[tuple[Backend, float]]:
    """Yield each device of this backend's kind with the share of its memory that is free.

    One that cannot be asked is left out: another process holds it exclusively, or it is broken.
    """
    kind = type(backend)
    for index in range(kind.count()):
        gpu = kind(torch.device(backend.device.type, index))
        try:
            share = gpu.free_memory() / gpu.total_memory()
        except RuntimeError:
            continue
        yield gpu, share


def _least_busy_gpu(backend: Backend) -> Backend:
    """Return the first GPU that is at least half free, or else the one with the largest free share.

    Asking a GPU takes some of its memory, so those after the first good one are not asked.
    """
    best, best_share = backend, 0.0
    for gpu, share in free_shares(backend):
        if share > best_share:
            best, best_share = replace(gpu, auto_selected=True), share
        if share >= LEAST_FREE_SHARE:
            break
    return best


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether a device ran out of memory. Only torch's CUDA allocator has a class for that.

    MPS, the CUDA driver, Triton and NVIDIA's libraries raise a RuntimeError that says so.
    """
    message = str(error).lower()
    return isinstance(error, torch.OutOfMemoryError) or any(text in message for text in _OUT_OF_MEMORY_TEXTS)
