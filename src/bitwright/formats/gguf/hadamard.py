"""Store a GGUF's matrices under llama.cpp's online Hadamard transform, and find the bases of a file that has it.

hadamard_keys.py says what the transform is.
"""

from collections.abc import Collection
from functools import lru_cache

import torch
from gguf import GGUFValueType, GGUFWriter

from bitwright.errors import BitwrightError
from bitwright.formats.gguf.container import GgufModel
from bitwright.formats.gguf.convert.layout import Layout, Stored
from bitwright.formats.gguf.hadamard_keys import EMBEDDING, HEAD, MATRICES, PREFIX, Keys
from bitwright.solver.basis import Basis, hadamard_basis, random_signs

#: llama.cpp's GPU back ends have a fast transform for these sizes of block.
BLOCKS = (64, 128, 256, 512, 1024, 2048, 4096, 8192)
#: The byte of a one in `GUARD_TYPE`.
GUARD_BYTE = 0x38


def rotatable_weights(layout: Layout, block: int, unsuited: Collection[str]) -> frozenset[str]:
    """Return the weights that can be stored in the Hadamard basis, which excludes the `unsuited` ones.

    A tensor is transformed whole, so a weight that shares one with an excluded weight is excluded too.
    """

    def is_listable(stored: Stored) -> bool:
        has_place = stored.name == EMBEDDING or bool(MATRICES.fullmatch(stored.name))
        return has_place and stored.shape[-1] % block == 0

    def can_rotate(stored: Stored) -> bool:
        return is_listable(stored) and all(part.weight in weights for part in stored.parts)

    weights = layout.places.keys() - set(unsuited)
    while stuck := {name for name in weights if not all(can_rotate(place.stored) for place in layout.places[name])}:
        weights -= stuck
    return frozenset(weights)


@lru_cache(maxsize=16)
def written_basis(width: int, block: int) -> Basis:
    """Return the basis of the tensors that Bitwright writes. The file has one vector of signs for each width."""
    return hadamard_basis(random_signs(width), block)


def guard_name(tensors: Collection[str]) -> str:
    """Return the name for a tensor of `GUARD_TYPE`: an input scale, which llama.cpp loads and never uses."""
    outputs = (name for name in tensors if name.endswith((".attn_output.weight", ".ssm_out.weight")))
    first = min(outputs, key=lambda name: int(name.split(".")[1]))
    return first.removesuffix("weight") + "input_scale"


def add_keys(writer: GGUFWriter, layout: Layout, weights: Collection[str], block: int) -> None:
    """Declare that the tensors which hold these weights are rotated."""
    widths = {place.stored.name: place.stored.shape[-1] for name in weights for place in layout.places[name]}
    if not widths.keys() - {EMBEDDING}:
        raise BitwrightError("--hadamard needs a quantized matrix besides the embedding. Drop it.")
    is_tied = EMBEDDING in widths and HEAD not in layout.tensors
    sign_widths = sorted(set(widths.values()))
    keys = Keys(
        version=2 if is_tied else 1,
        block_size=block,
        transform="normalized-sylvester-walsh-hadamard",
        axis="input-last-dimension",
        sign_mode="explicit",
        sign_widths=sign_widths,
        sign_values=torch.cat([written_basis(width, block).s for width in sign_widths]).int().tolist(),
        weight_names=[name for name in widths if name != EMBEDDING],
        inverse_weight_names=["token_embd.weight"] if EMBEDDING in widths else [],
        tied_output=is_tied,
    )
    for key, value in keys.model_dump(exclude_defaults=True).items():
        kind = GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value)
        writer.add_key_value(PREFIX + key, value, kind)


def stored_bases(model: GgufModel, keys: Keys) -> dict[str, Basis]:
    """Return the basis of each tensor that a file's keys list."""
    widths = {name: model.tensors[name].shape[-1] for name in keys.names}
    bases = {
        width: hadamard_basis(torch.tensor(keys.signs(width), dtype=torch.float32), keys.block_size)
        for width in set(widths.values())
    }
    return {name: bases[width] for name, width in widths.items()}
