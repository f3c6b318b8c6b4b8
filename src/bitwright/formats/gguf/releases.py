"""What released builds of llama.cpp load."""

from collections.abc import Mapping

from bitwright.formats.gguf.checkout import COMMIT
from bitwright.formats.gguf.container import Field

#: The oldest build that the files are tested in.
BUILD = 9222

#: The architectures of language models that it knows.
_KNOWN = """afmoe apertus arcee arctic arwkv7 baichuan bailingmoe bailingmoe2 bitnet bloom chameleon
chatglm codeshell cogvlm cohere2 command-r dbrx deci deepseek deepseek2 deepseek2-ocr dots1 dream
ernie4_5 ernie4_5-moe exaone exaone-moe exaone4 falcon falcon-h1 gemma gemma2 gemma3 gemma3n gemma4
glm-dsa glm4 glm4moe gpt-oss gpt2 gptj gptneox granite granitehybrid granitemoe grok grovemoe
hunyuan-dense hunyuan-moe hunyuan_vl internlm2 jais jais2 jamba kimi-linear lfm2 lfm2moe llada llada-moe
llama llama4 maincoder mamba mamba2 mellum mimo2 minicpm minicpm3 minimax-m2 mistral3 mistral4 mpt
nemotron nemotron_h nemotron_h_moe olmo olmo2 olmoe openelm orion paddleocr phi2 phi3 phimoe plamo
plamo2 plamo3 plm qwen qwen2 qwen2moe qwen2vl qwen3 qwen35 qwen35moe qwen3moe qwen3next qwen3vl
qwen3vlmoe refact rnd1 rwkv6 rwkv6qwen2 rwkv7 seed_oss smallthinker smollm3 stablelm starcoder
starcoder2 step35 xverse""".split()  # noqa: SIM905
#: Those whose multi-token-prediction blocks it runs, or skips.
_WITH_MTP = ("qwen35", "qwen35moe", "glm4moe", "glm-dsa")


def least_build(architecture: str, mtp: bool) -> list[str]:
    """A notice, where that build is too old."""
    later = f"It needs a llama.cpp later than b{BUILD}, such as commit {COMMIT}"
    if architecture not in _KNOWN:
        return [f"{later}, for its architecture ({architecture})."]
    if mtp and architecture not in _WITH_MTP:
        return [f"{later}, for its multi-token-prediction block. With --drop-mtp it does not."]
    return []


def crashes_on(architecture: str, fields: Mapping[str, Field]) -> str | None:
    """Why llama.cpp would crash on a file with this metadata."""
    widths = [fields.get(f"{architecture}.attention.{key}") for key in ("key_length", "indexer.key_length")]
    if architecture == "deepseek4" and widths[0] and widths[0] == widths[1]:
        return "llama.cpp divides by zero where head_dim equals index_head_dim"
    return None


def for_released(architecture: str, fields: Mapping[str, Field]) -> dict[str, Field]:
    """With the keys that they read, and the converter no longer writes."""
    epsilon = fields.get(f"{architecture}.attention.layer_norm_epsilon") if "nemotron_h" in architecture else None
    return ({f"{architecture}.attention.layer_norm_rms_epsilon": epsilon} if epsilon else {}) | dict(fields)
