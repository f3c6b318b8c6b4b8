"""What differs between kinds of device: their memory, dtypes, batch sizes and kernels."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

import psutil
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from bitwright.backend.matmul import fast_matmul, has_instruction
from bitwright.backend.memory import release_memory, total_memory
from bitwright.backend.precision import Precision
from bitwright.errors import BitwrightError

CPU = torch.device("cpu")

_LEAST_TOKENS, _LEAST_ELEMENTS, _LEAST_LOGITS = 512, 1 << 20, 2_000_000
_CACHED_ELEMENTS = 1 << 18


@dataclass
class Batches:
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
    batches: Batches = field(default_factory=Batches)
    precision: Precision = field(default_factory=Precision)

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

    def largest_batches(self, memory: int) -> Batches:
        """On a CPU, larger ones would only leave the caches."""
        return Batches()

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
        return torch.cuda.mem_get_info(self.device)[0]

    def has_bfloat16(self) -> bool:
        return torch.cuda.get_device_capability(self.device)[0] >= 8

    def largest_batches(self, memory: int) -> Batches:
        elements = max(Batches.elements, 1 << (memory // 256).bit_length() - 1)
        return Batches(8192, elements, max(Batches.logits, elements // 2), 1024, memory * 7 // 10)

    @contextmanager
    def computing(self) -> Iterator[None]:
        """The caller's program may have allowed TF32, which is too coarse to factor a Hessian in."""
        matmul = torch.backends.cuda.matmul
        before = matmul.fp32_precision, matmul.allow_bf16_reduced_precision_reduction
        matmul.fp32_precision, matmul.allow_bf16_reduced_precision_reduction = "ieee", False
        try:
            with super().computing():
                yield
        finally:
            matmul.fp32_precision, matmul.allow_bf16_reduced_precision_reduction = before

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

    def largest_batches(self, memory: int) -> Batches:
        return Batches(4096, logits=32_000_000, strip=1024)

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
    return BACKENDS[kind](torch.device(name if index and kind == "cuda" else kind))


def is_out_of_memory(error: BaseException) -> bool:
    """MPS, and cuBLAS as it makes its workspace, raise a plain RuntimeError."""
    texts = "MPS backend out of memory", "CUBLAS_STATUS_ALLOC_FAILED"
    return isinstance(error, torch.OutOfMemoryError) or any(text in str(error) for text in texts)
