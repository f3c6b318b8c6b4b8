"""One of the float tensors that a file stands for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from bitwright.codecs.activations import Activations
from bitwright.codecs.scheme import FLOAT, Scheme
from bitwright.solver.basis import Basis
from bitwright.solver.grid import QuantizedTensor
from bitwright.store.header import TensorInfo


@dataclass(frozen=True, slots=True)
class LazyTensor:
    """A float tensor that is read and decoded only when it is asked for."""

    #: The dtype is the one in which it would be kept as a float; `load` may give a wider one.
    info: TensorInfo
    #: The stored tensors or files that it comes from.
    origins: tuple[str, ...]
    #: Its values, or a slice of its first axis.
    load: Callable[[slice], Tensor]
    #: None for a quantized tensor that can only be decoded.
    scheme: Scheme | None = FLOAT
    #: Its codes and grids, where it has a scheme, and the basis that those are in.
    rounded: Callable[[slice], QuantizedTensor] | None = None
    basis: Callable[[], Basis] | None = None
    #: How the runtime rounds its inputs, with the stored scale: one, or one for each expert of a stack.
    inputs: Callable[[], Activations] | None = None
    #: Gives what `load` does, but decodes it on a device.
    upload: Callable[[slice, torch.device], Tensor] | None = None


LazyTensors = dict[str, LazyTensor]


def derived(parts: Sequence[LazyTensor], shape: tuple[int, ...], how: Callable[..., Tensor]) -> LazyTensor:
    """Return a small tensor that `how` computes from the whole of some others."""
    return LazyTensor(
        TensorInfo(parts[0].info.dtype, shape),
        tuple(origin for part in parts for origin in part.origins),
        lambda run: how(*(part.load(slice(None)) for part in parts))[run],
        FLOAT if all(part.scheme == FLOAT for part in parts) else None,
    )
