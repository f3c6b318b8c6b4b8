"""Backends describe what differs between kinds of device: memory, dtypes, batch sizes and kernels."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import psutil
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from bitwright.backend.matmul import fast_matmul, has_instruction, has_integer_matmul, true_float32
from bitwright.backend.memory import release_memory, total_memory
from bitwright.backend.precision import Precision
from bitwright.errors import BitwrightError

CPU = torch.device("cpu")
#: A GPU with less of its memory free is left to the programs that are using it.
LEAST_FREE_SHARE = 0.5

_LEAST_TOKENS = 512
_LEAST_ELEMENTS = 1 << 20
_LEAST_LOGITS = 2_000_000
#: This many elements of a tensor stay in a CPU's cache.
_CACHED_ELEMENTS = 1 << 18
#: Errors are matched in lower case. The second text comes from cuBLAS and cuSOLVER, and the third from cuDNN.
_OUT_OF_MEMORY_TEXTS = ("out of memory", "_status_alloc_failed", "device_allocation_failed")


@dataclass
class BatchSizes:
    """These sizes bound the work done at once. A job shares one instance, so halving it reaches every stage."""

    #: The tokens that go through a block or an expert together.
    tokens: int = 2048
    #: The elements of the weights, or of their Hessians, that are loaded or solved together.
    elements: int = 1 << 22
    #: The logits that are computed together.
    logits: int = 8_000_000
    #: The columns of a symmetric product that are computed together.
    strip: int = 128
    #: The bytes that matrices of several layers may take, so that they are rounded in the same launches.
    room: int = 0

    def halve(self) -> bool:
        """Halve the sizes in place, down to their minimums, and return whether any of them changed."""
        before = replace(self)
        self.tokens = max(_LEAST_TOKENS, self.tokens // 2)
        self.logits = max(_LEAST_LOGITS, self.logits // 2)
        self.elements = max(_LEAST_ELEMENTS, self.elements // 2)
        self.room = self.room // 2 if self.elements > _LEAST_ELEMENTS else 0
        return self != before


@dataclass(frozen=True)
class Backend:
    """A backend is a device with its batch sizes and precision. This base class is the CPU."""

    device: torch.device = CPU
    batches: BatchSizes = field(default_factory=BatchSizes)
    precision: Precision = field(default_factory=Precision)
    #: Whether we chose the GPU's index because the user named none. The job may then use the other GPUs too.
    auto_selected: bool = False

    #: Whether the solver's kernel runs on the device.
    has_kernel: ClassVar[bool] = True
    #: Whether the device's memory is separate from the host's.
    discrete: ClassVar[bool] = False
    #: Whether `torch.linalg.eigh` runs on the device.
    has_eigh: ClassVar[bool] = True
    #: Whether starting a small operation costs more than doing it.
    slow_to_launch: ClassVar[bool] = False

    @staticmethod
    def count() -> int:
        """Return the number of usable devices of this kind."""
        return 1

    def total_memory(self) -> int:
        """Return the device's memory in bytes, whether it is free or not."""
        return total_memory()

    def free_memory(self) -> int:
        """Return the bytes that a job could get. On a CPU this includes swap and what other programs use now."""
        return self.total_memory() + int(psutil.swap_memory().free)

    def has_bfloat16(self) -> bool:
        """Return whether the device multiplies faster in bfloat16 than in float32."""
        return has_instruction("avx512_bf16") or has_instruction("amx_bf16")

    def has_integers(self) -> bool:
        """Return whether matmuls in 8-bit integers save time on the device. A GPU is fast enough without them."""
        return self.device == CPU and has_integer_matmul()

    def largest_batches(self, memory: int) -> BatchSizes:
        """Return the best batch sizes for `memory` bytes. On a CPU, larger ones would only overflow the caches."""
        return BatchSizes()

    def runs(self, tokens: int) -> list[int]:
        """Split an expert's `tokens` into chunks that go through it one at a time, and return their sizes."""
        full_chunks, remainder = divmod(tokens, self.batches.tokens)
        sizes = [self.batches.tokens] * full_chunks
        if remainder:
            sizes.append(remainder)
        return sizes

    def cached_rows(self, x: Tensor) -> list[slice]:
        """Split the rows of `x` [rows, columns] into ranges that stay in the cache through several passes."""
        step = len(x) if self.slow_to_launch else max(1, _CACHED_ELEMENTS // x.shape[1])
        return [slice(first, first + step) for first in range(0, len(x), step)]

    def computing(self) -> AbstractContextManager[object]:
        """Return a context with the settings under which all work on the device is done."""
        return fast_matmul()

    def differentiating(self) -> AbstractContextManager[object]:
        """Return a context in which gradients come out the same on every run."""
        return nullcontext()

    def release(self) -> None:
        """Give the memory that the allocator has cached back to the system."""
        release_memory(0)

    def at(self, dtype: torch.dtype, *, integers: bool = False) -> Self:
        """Return this backend with its matmuls in `dtype`, and some in `integers`. The two share their batch sizes."""
        native = dtype == torch.float32 or self.has_bfloat16()
        return replace(self, precision=Precision(dtype, native, integers and self.has_integers()))


class Cuda(Backend):
    """This backend is an NVIDIA GPU."""

    discrete = True
    slow_to_launch = True

    @staticmethod
    def count() -> int:
        # `device_count` alone also counts GPUs whose driver is too old.
        return torch.cuda.device_count() if torch.cuda.is_available() else 0

    def total_memory(self) -> int:
        return int(torch.cuda.get_device_properties(self.device).total_memory)

    def free_memory(self) -> int:
        self.release()
        try:
            return torch.cuda.mem_get_info(self.device)[0]
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            return 0  # There is not even room for this process's CUDA context.

    def has_bfloat16(self) -> bool:
        return torch.cuda.get_device_capability(self.device)[0] >= 8

    def largest_batches(self, memory: int) -> BatchSizes:
        power_of_two = 1 << ((memory // 256).bit_length() - 1)
        elements = max(BatchSizes.elements, power_of_two)
        logits = max(BatchSizes.logits, elements // 2)
        return BatchSizes(tokens=8192, elements=elements, logits=logits, strip=1024, room=memory * 7 // 10)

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
            if torch.cuda.is_initialized():  # Otherwise the caller cannot have entered a stream.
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
        """Use unfused attention, because the fused kernels add up gradients in no fixed order."""
        return sdpa_kernel(SDPBackend.MATH)

    def release(self) -> None:
        torch.cuda.empty_cache()


class Mps(Backend):
    """This backend is an Apple GPU. It has no solver kernel, so rounding stays on the CPU."""

    has_kernel = False
    has_eigh = False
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
        return BatchSizes(tokens=4096, logits=32_000_000, strip=1024)

    def runs(self, tokens: int) -> list[int]:
        """Split the last chunk into powers of two, because MPS keeps a compiled graph for every shape it meets."""
        full_chunks, remainder = divmod(tokens, self.batches.tokens)
        powers_of_two = [1 << bit for bit in range(remainder.bit_length()) if remainder & (1 << bit)]
        return [self.batches.tokens] * full_chunks + powers_of_two

    def release(self) -> None:
        torch.mps.empty_cache()


#: The kinds of device under torch's names, with the fastest first.
BACKENDS: dict[str, type[Backend]] = {"cuda": Cuda, "mps": Mps, "cpu": Backend}


def find_backend(name: str) -> Backend:
    """Return the backend for a value of `--device`, such as `auto`, `cpu` or `cuda:1`."""
    counts = {kind: backend.count() for kind, backend in BACKENDS.items()}
    usable = [kind for kind, count in counts.items() if count]
    wanted = usable[0] if name == "auto" else name
    kind, _, index = wanted.partition(":")
    number = index or "0"
    if not number.isdecimal() or int(number) >= counts.get(kind, 0):
        raise BitwrightError(f"There is no device {name!r} here. Use --device with one of: auto, {', '.join(usable)}.")
    if kind == "cuda" and index:
        return BACKENDS[kind](torch.device(name))
    backend = BACKENDS[kind](torch.device(kind))
    if kind == "cuda" and counts[kind] > 1:
        return _least_busy_gpu(backend)
    return backend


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
    best = backend
    best_share = 0.0
    for gpu, share in free_shares(backend):
        if share > best_share:
            best = replace(gpu, auto_selected=True)
            best_share = share
        if share >= LEAST_FREE_SHARE:
            break
    return best


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether a device ran out of memory. Only torch's CUDA allocator has a class for that.

    MPS, the CUDA driver, Triton and NVIDIA's libraries raise a RuntimeError that says so.
    """
    message = str(error).lower()
    return isinstance(error, torch.OutOfMemoryError) or any(text in message for text in _OUT_OF_MEMORY_TEXTS)
