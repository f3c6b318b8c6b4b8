"""Multi-token-prediction blocks, from which mlx-vlm drafts tokens.

They go in a file that the index does not list, since the loaders of the model itself variously drop them, refuse
them, or take them as a sign that its norms need shifting. mlx-vlm's drafter finds them there, and rearranges them as it
does the original's.
"""

from typing import Any

from bitwright.formats.base import Contents, Description
from bitwright.model.graph.settings import MTP_COUNT, setting
from bitwright.model.weights.inventory import Inventory
from bitwright.sizes import format_size
from bitwright.store.header import DTYPE_BITS, encode_header
from bitwright.store.tensors import TORCH_DTYPES, raw_bytes

MTP_FILE = "mtp.safetensors"
NO_MTP = "multi-token-prediction block: no part of the model that MLX loads"

#: The types for which mlx-vlm 0.8.6 builds a drafter from a checkpoint's own tensors.
_DRAFTED = """bailing_hybrid deepseek_v4 glm5_next glm_moe_dsa granite_docling hy_v4 inkling2
inkling2_loop inkling_mm_model mellum mistral_large4 nemotron_h qwen3_5 qwen3_5_moe qwen3_next qwen4_exp
qwen4_moe""".split()  # noqa: SIM905


def drafter_tensors(inventory: Inventory) -> list[str]:
    """List the source's tensors that go to the drafter's file, which are none for a type that has no drafter."""
    if inventory.graph.model_type.removesuffix("_text") not in _DRAFTED:
        return []
    return [name for name, reason in inventory.left_out.items() if reason == NO_MTP]


def add_drafter(contents: Contents, inventory: Inventory, config: dict[str, Any]) -> Description:
    """Write the blocks where mlx-vlm can use them, and declare them again in `config`."""
    names = drafter_tensors(inventory)
    source = contents.original
    if not names or not source:
        return Description()
    names.sort(key=lambda name: -DTYPE_BITS[source.tensors[name].dtype])  # The widest first keeps all aligned.
    tensors = {name: source.tensors[name] for name in names}
    with (contents.folder / MTP_FILE).open("wb") as file:
        file.write(encode_header(tensors, {"format": "pt"}))
        for name, info in tensors.items():
            file.write(raw_bytes(source.load(name).to(TORCH_DTYPES[info.dtype]).contiguous()))
        size = format_size(file.tell())
    set_aside = dict.fromkeys(names, f"multi-token-prediction block: in {MTP_FILE}, outside the budget")
    for key in MTP_COUNT:
        for section in (config, config.get("text_config") or {}):
            if key in section:
                section[key] = setting(inventory.config, key) or section[key]
    notice = (
        f"{MTP_FILE} has the multi-token-prediction block, in float. Its {size} are outside the budget, and are loaded "
        "only where mlx-vlm is given this folder as its --draft-model too. --drop-mtp leaves it out."
    )
    return Description([notice], set_aside)
