"""This module knows what released builds of llama.cpp load, and words the notices for files that need a later one."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from bitwright.formats.gguf.checkout import COMMIT
from bitwright.formats.gguf.container import Field, GgufModel
from bitwright.formats.gguf.hadamard_keys import is_declared

#: The oldest build that the files are tested in.
BUILD = 9222
#: How messages name the online Hadamard transform.
HADAMARD = "its Hadamard transform"
#: How they name the one type that Bitwright writes and that build lacks.
LATE_TYPE = "its tensors of type Q2_0"
#: The major version of llama.cpp at the converter's commit.
_PINNED_MAJOR = 1

#: The architectures that the oldest tested build knows: language models, and then encoders.
_KNOWN_ARCHITECTURES = """
afmoe apertus arcee arctic arwkv7 baichuan bailingmoe bailingmoe2 bitnet bloom chameleon
chatglm codeshell cogvlm cohere2 command-r dbrx deci deepseek deepseek2 deepseek2-ocr dots1 dream
ernie4_5 ernie4_5-moe exaone exaone-moe exaone4 falcon falcon-h1 gemma gemma2 gemma3 gemma3n gemma4
glm-dsa glm4 glm4moe gpt-oss gpt2 gptj gptneox granite granitehybrid granitemoe grok grovemoe
hunyuan-dense hunyuan-moe hunyuan_vl internlm2 jais jais2 jamba kimi-linear lfm2 lfm2moe llada llada-moe
llama llama4 maincoder mamba mamba2 mellum mimo2 minicpm minicpm3 minimax-m2 mistral3 mistral4 mpt
nemotron nemotron_h nemotron_h_moe olmo olmo2 olmoe openelm orion paddleocr phi2 phi3 phimoe plamo
plamo2 plamo3 plm qwen qwen2 qwen2moe qwen2vl qwen3 qwen35 qwen35moe qwen3moe qwen3next qwen3vl
qwen3vlmoe refact rnd1 rwkv6 rwkv6qwen2 rwkv7 seed_oss smallthinker smollm3 stablelm starcoder
starcoder2 step35 xverse
bert eurobert gemma-embedding jina-bert-v2 jina-bert-v3 modern-bert neo-bert nomic-bert nomic-bert-moe""".split()  # noqa: SIM905
#: The architectures whose multi-token-prediction blocks it runs, or skips.
_WITH_MTP = ("qwen35", "qwen35moe", "glm4moe", "glm-dsa")
#: The types that some GPU backends lack.
_NO_KERNEL = {"TQ1_0": "CUDA or Metal", "TQ2_0": "CUDA", "NVFP4": "Metal"}
#: The projectors of towers that the oldest tested build knows.
_KNOWN_PROJECTORS = """cogvlm deepseekocr dots_ocr gemma3 gemma3na gemma3nv gemma4a gemma4v glm4v glma granite_speech
hunyuanvl idefics3 internvl janus_pro kimik25 kimivl lfm2 lfm2a lightonocr llama4 meralion mimovl minicpmv4_6
musicflamingo nemotron_v2_vl paddleocr phi4 pixtral qwen2.5o qwen2.5vl_merger qwen2a qwen2vl_merger qwen3a
qwen3vl_merger step3vl ultravox voxtral youtuvl""".split()  # noqa: SIM905


def why_later_build(architecture: str, metadata: Mapping[str, Any]) -> str | None:
    """Name what the oldest tested build cannot load in a file with this metadata, if there is anything."""
    if is_declared(metadata):
        return HADAMARD
    if architecture not in _KNOWN_ARCHITECTURES:
        return f"its architecture ({architecture})"
    indexers = metadata.get(f"{architecture}.attention.indexer.types")
    if isinstance(indexers, list) and not all(indexers):
        return "its layers that share an indexer"
    if metadata.get(f"{architecture}.nextn_predict_layers") and architecture not in _WITH_MTP:
        return "its multi-token-prediction block, which --drop-mtp leaves out"
    return None


def needs_later_build(model: GgufModel) -> bool:
    """Tell whether a file is known to need a later llama.cpp than the oldest tested build."""
    metadata = {key: field.value for key, field in model.fields.items()}
    has_late_type = any(tensor.kind == "Q2_0" for tensor in model.tensors.values())
    return has_late_type or why_later_build(model.architecture, metadata) is not None


def knows_projectors(projectors: Collection[str]) -> bool:
    """Tell whether the oldest tested build loads towers with all of these projectors."""
    return set(projectors) <= set(_KNOWN_PROJECTORS)


def slow_types_notice(kinds: Collection[str]) -> str | None:
    """Say which of a file's ggml types some of llama.cpp's GPU backends cannot multiply by."""
    gaps = [f"{kind} on {backends}" for kind, backends in _NO_KERNEL.items() if kind in kinds]
    if not gaps:
        return None
    return (
        f"llama.cpp has no kernel for {', nor for '.join(gaps)}. There those matrices run on the CPU, which is slower."
    )


def later_build_sentence(feature: str) -> str:
    """Return the sentence that says that a file needs a later llama.cpp for a feature."""
    return f"It needs a llama.cpp later than b{BUILD}, such as commit {COMMIT}, for {feature}."


def is_too_old(version_text: str, *, needs_later_build: bool) -> bool:
    """Tell whether the llama.cpp that prints this for `--version` may fail on a sound file merely because of its age.

    Older builds print `version: 9222 (commit)`, and newer ones `version: 1.0.0 (build N, commit ...)`. A build made
    without llama.cpp's history has the number 0 or 1.
    """
    if named := re.search(r"^version: (\d+)\.\S* \(build (\d+)", version_text, re.MULTILINE):
        major, build = map(int, named.groups())
    elif numbered := re.search(r"^version: (\d+) ", version_text, re.MULTILINE):
        major = 0
        build = int(numbered[1])
    else:
        return needs_later_build
    return major < _PINNED_MAJOR if needs_later_build else 1 < build < BUILD


def crashes_on(architecture: str, fields: Mapping[str, Field]) -> str | None:
    """Return the reason why llama.cpp would crash on a file with this metadata, if there is one."""
    head_size = fields.get(f"{architecture}.attention.key_length")
    indexer_head_size = fields.get(f"{architecture}.attention.indexer.key_length")
    if architecture == "deepseek4" and head_size and head_size == indexer_head_size:
        return "llama.cpp divides by zero where head_dim equals index_head_dim"
    return None


def for_released(architecture: str, fields: Mapping[str, Field]) -> dict[str, Field]:
    """Return the converter's metadata with the keys that released builds read, and that it no longer writes."""
    added = {}
    epsilon = fields.get(f"{architecture}.attention.layer_norm_epsilon")
    if "nemotron_h" in architecture and epsilon:
        added[f"{architecture}.attention.layer_norm_rms_epsilon"] = epsilon
    return added | dict(fields)
