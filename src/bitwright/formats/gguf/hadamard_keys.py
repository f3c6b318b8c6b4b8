"""The `prism.hadamard` keys, in which a GGUF declares llama.cpp's online Hadamard transform. It needs no torch.

A listed matrix is stored as W D H, and the runtime multiplies it by H D x. D is a diagonal of signs, and H is
Sylvester's matrix, applied to each block of columns. A listed embedding is rotated back after the lookup.
"""

import re
from collections.abc import Collection
from itertools import accumulate
from typing import Literal

from pydantic import BaseModel, PositiveInt

from bitwright.errors import BitwrightError
from bitwright.formats.gguf.container import GgufModel
from bitwright.textfiles import validate

PREFIX = "prism.hadamard."
#: llama.cpp refuses the keys for any other architecture.
ARCHITECTURES = ("llama", "qwen3", "qwen3moe", "qwen35", "qwen35moe", "qwen3next")
EMBEDDING = "token_embd.weight"
HEAD = "output.weight"
#: The tensors whose inputs llama.cpp can transform.
MATRICES = re.compile(
    r"(output|blk\.\d+\.(attn_(q|k|v|qkv|gate|output)|ffn_(gate|up|down)(_exps|_shexp)?|ffn_gate_up_exps|ssm_out))"
    r"\.weight"
)
#: Builds that predate the transform ignore its keys. They stop at a tensor of this type, which is the newest.
GUARD_TYPE = "F8_E4M3"


class Keys(BaseModel):
    """The keys of a file, without their prefix."""

    version: Literal[1, 2]
    block_size: PositiveInt
    transform: Literal["normalized-sylvester-walsh-hadamard"]
    axis: Literal["input-last-dimension"]
    sign_mode: Literal["identity", "explicit"]
    #: One vector of signs for each of these widths, all joined end to end.
    sign_widths: list[PositiveInt] = []
    sign_values: list[Literal[-1, 1]] = []
    weight_names: list[str]
    inverse_weight_names: list[Literal["token_embd.weight"]] = []
    #: Whether the rotated embedding is also the head.
    tied_output: bool = False
    #: Whether the columns of `ssm_out` are in the source's order, although the converter would reorder them.
    gdn_v_grouped: bool = False

    @property
    def names(self) -> list[str]:
        """All the rotated tensors."""
        return [*self.weight_names, *self.inverse_weight_names]

    def signs(self, width: int) -> list[int]:
        """Return the signs for the tensors of one width."""
        if self.sign_mode == "identity":
            return [1] * width
        start = dict(zip(self.sign_widths, accumulate(self.sign_widths, initial=0), strict=False))[width]
        return list(self.sign_values[start : start + width])


def is_declared(keys: Collection[str]) -> bool:
    """Tell whether a file with these keys declares the transform."""
    return any(key.startswith(PREFIX) for key in keys)


def is_guarded(model: GgufModel) -> bool:
    """Tell whether a file has a tensor at which the builds that predate the transform stop."""
    return any(tensor.kind == GUARD_TYPE for tensor in model.tensors.values())


def read_keys(model: GgufModel) -> Keys | None:
    """Return a file's keys, if it has any. Those that llama.cpp would refuse, or misread, are refused."""
    if not is_declared(model.fields):
        return None
    subject = f"The Hadamard transform of {next(iter(model.parts))}"
    stated = {key.removeprefix(PREFIX): field.value for key, field in model.fields.items() if key.startswith(PREFIX)}
    keys = validate(Keys, stated, subject)
    fault = _fault_in_settings(model, keys) or _fault_in_tensors(model, keys)
    if fault:
        raise BitwrightError(f"{subject} cannot be applied: {fault}. Fetch or export the file again.")
    return keys


def _fault_in_settings(model: GgufModel, keys: Keys) -> str | None:
    if model.architecture not in ARCHITECTURES:
        return f"llama.cpp does not apply it to {model.architecture!r}"
    if keys.block_size.bit_count() != 1:
        return "its block size is not a power of two"
    if keys.sign_mode == "explicit" and sum(keys.sign_widths) != len(keys.sign_values):
        return "it has more or fewer signs than its widths add up to"
    if not keys.weight_names or len(set(keys.names)) < len(keys.names):
        return "it lists no matrix, or one twice"
    is_tied = bool(keys.inverse_weight_names) and HEAD not in model.tensors
    if not model.missing and not is_tied == keys.tied_output == (keys.version == 2):
        return "version 2 and tied_output are for a rotated embedding that is also the head, which needs both"
    return None


def _fault_in_tensors(model: GgufModel, keys: Keys) -> str | None:
    for name in keys.weight_names:
        if not MATRICES.fullmatch(name):
            return f"llama.cpp cannot transform the inputs of {name!r}"
    for name in keys.names:
        if name not in model.tensors:
            if model.missing:
                continue
            return f"it lists {name}, which the file does not have"
        width = model.tensors[name].shape[-1]
        if width % keys.block_size:
            return f"its block size does not divide the width of {name}"
        if keys.sign_mode == "explicit" and width not in keys.sign_widths:
            return f"it has no signs for the width of {name}"
    return None
