"""The models that vMLX, the runtime of JANG bundles, can run. It is built on older releases of mlx-lm and mlx-vlm."""

from collections.abc import Mapping

from bitwright.codecs.scheme import FLOAT, Scheme
from bitwright.formats.format import Format
from bitwright.formats.mlx.config import shares_indexers
from bitwright.model.weight import Weight

VMLX = "vMLX"
RELEASE = "1.6.81"

#: The types of today's MLX that neither vMLX nor the releases of mlx-lm and mlx-vlm that it accepts have a model for.
_LACKING = """cohere2_moe cohere_compass diffusion_gemma ergo flint granite_docling hy_v4 inkling2 inkling2_loop
kolibri1 lfm3 lfm3_vl llava_onevision minicpm5_moe minicpm_ocr mistral_large4 molmo3 nemotron_h_omni qwen4 qwen4_moe
qwen4_moe_text qwen4_text unlimited_ocr""".split()  # noqa: SIM905
#: These models remove their head for each file that lacks one. vMLX shows them every file again, and they then fail.
NEED_HEAD_IN_EVERY_FILE = ("gemma3_text", "recurrent_gemma")


def why_not_vmlx(target: Format) -> str | None:
    """Give the reason why vMLX would fail on a model that MLX runs, or would compute something else."""
    if target.graph.model_type in _LACKING:
        return f"{VMLX} {RELEASE} lacks this type"
    if target.graph.model_type == "lfm2_moe":
        return f"{VMLX} {RELEASE} needs mlx-lm 0.31 for quantized experts, which routes this family by the wrong rule"
    if target.graph.model_type == "glm_moe_dsa" and shares_indexers(target):
        return f"{VMLX} {RELEASE} cannot share an indexer among its layers"
    return None


def vmlx_requirement(schemes: Mapping[Weight, Scheme]) -> str:
    """State the releases that are known to load a bundle with these schemes."""
    sentence = f"{VMLX} {RELEASE} is the oldest release known to load it."
    if any(weight.stacked and scheme != FLOAT for weight, scheme in schemes.items()):
        sentence += " It runs quantized experts only with mlx-lm 0.31: install 'mlx-lm<0.32' beside it."
    return sentence
