"""Our files in real vLLM on a CPU, beside our own decoding. `make test-servers` makes its environment."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch
from running import logits

import bitwright

PYTHON = os.environ.get("VLLM_PYTHON") or Path(sys.prefix, "vllm/bin/python")
WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}
SCHEMES = ("fp8", "fp8-block", "int8", "nvfp4", "mxfp4", "mxfp8")
FAMILIES = ("mixtral", "granitemoe", "lfm2_moe", "glm4_moe", "qwen3_5_moe", "qwen3_vl_moe", "gemma3")
MIXED = {"bits": 4, "pins": ["*layers.0.*=8/32", "*layers.1.*.o*_proj=float"], "hardware": "ampere"}
COMPRESSED = {"to": "compressed-tensors"}
#: A family, and the options.
CASES = {
    **{
        f"{family}-{bits}{'-weights' if alone else ''}": (family, COMPRESSED | {"bits": bits, "weights_only": alone})
        for family in ("llama", "qwen3_moe")
        for bits in SCHEMES
        for alone in (False, True)
    },
    **{
        f"{family}-{to}": (family, MIXED | {"to": to})
        for family in FAMILIES
        for to in ("autoround", *COMPRESSED.values())
    },
    **{
        f"{family}-{hardware}": (family, COMPRESSED | {"bpw": bpw, "hardware": hardware, "effort": "standard"})
        for family in ("llama", "qwen3_moe")
        for hardware, bpw in (("ampere", 6), ("hopper", 9), ("blackwell", 8))
    },
    "qwen3_moe-int8-blackwell": ("qwen3_moe", COMPRESSED | {"bits": "int8", "hardware": "blackwell"}),
    "qwen3_moe-fp8-beside-integers": ("qwen3_moe", COMPRESSED | {"bits": "fp8", "pins": ["*experts*=4"]}),
    "llama-4": ("llama", COMPRESSED | {"bits": 4, "pins": ["lm_head=4"]}),
    "llama-4-autoround": ("llama", {"to": "autoround", "bits": 4, "pins": ["lm_head=4"]}),
    "llama-tables": ("llama", COMPRESSED | {"bits": "fp8", "pins": ["lm_head=fp8", "*embed_tokens=4"]}),
    "llama-cache": ("llama", COMPRESSED | {"bits": 4, "kv_cache": "fp8", "effort": "standard"}),
    "gemma3-towers": ("gemma3", {"to": "autoround", "bits": 8, "towers": 8}),
    "mixtral-for-transformers": ("mixtral", {"to": "autoround", "bits": 4}),
    "refused": ("lfm2_moe", {"to": "autoround", "bits": 4}),
}
#: vLLM departs from Transformers on these even in float, so it runs our decoding of them too.
ASTRAY = ("lfm2_moe-autoround", "lfm2_moe-compressed-tensors")
AVX512 = torch.cpu.get_capabilities().get("avx512_vnni")
#: Those that need no stand-in.
OWN_KERNELS = (
    "llama-fp8",
    "llama-nvfp4",
    *("llama-int8", "llama-4", "llama-4-autoround", "llama-cache") * bool(AVX512),
)


def make(folder, family, dtype):
    sizes = WIDE | ({"moe_intermediate_size": 128} if family.endswith("_moe") else {})
    if family.startswith("qwen3_") and family in tiny.TOWERS:
        sizes["head_dim"] = 32
        sections = [4, 2, 2] if family == "qwen3_5_moe" else [8, 4, 4]
        sizes["rope_parameters"] = tiny.SETTINGS[f"{family}_text"]["rope_parameters"] | {"mrope_section": sections}
    sizes |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128} if family == "qwen3_5_moe" else {}
    sizes |= {"norm_topk_prob": True} if family == "qwen3_vl_moe" else {}
    return tiny.make(folder, family, dtype, **sizes)


@pytest.fixture(scope="module")
def outputs(tmp_path_factory, text):
    """In float32 where activations are rounded: 16-bit arithmetic would move some of them to another level."""
    root = tmp_path_factory.mktemp("vllm")
    for name, (family, options) in CASES.items():
        exact = options.get("bits") in SCHEMES or options.get("hardware") in ("hopper", "blackwell")
        if not (source := root / "sources" / f"{family}-{exact}").exists():
            make(source, family, torch.float32 if exact else torch.bfloat16)
        how = {"calibration": text, "tokens": 1024} if "effort" in options else {"effort": "quick"}
        bitwright.quantize(source, root / name, **options, **how)
    for name in ASTRAY:
        bitwright.convert(root / name, root / f"{name}-float", to="float")
    folders = [root / name for name in (*CASES, *(f"{name}-float" for name in ASTRAY))]
    torch.save(tiny.IDS, root / "ids.pt")
    command = [PYTHON, Path(__file__).with_name("run_vllm.py"), root / "ids.pt", *folders]
    subprocess.run(command, check=True)
    return root


@pytest.mark.parametrize("name", [name for name in CASES if name != "refused"])
def test_vllm_loads_it_and_matches(outputs, name):
    found = torch.load(outputs / name / "vllm.pt")
    if "requires x86 with AVX-512" in found.get("error", ""):
        pytest.skip("vLLM has no FP8 cache on this processor")
    assert "error" not in found, found["error"]
    decoded = outputs / f"{name}-float/vllm.pt"
    expected = torch.load(decoded)["scores"] if name in ASTRAY else logits(outputs / name)[:, :-1]
    ours, theirs = (x - x.mean(-1, keepdim=True) for x in (expected, found["scores"]))
    exact = tiny.config(outputs / name)["dtype"] == "float32"
    assert ((theirs - ours).norm(dim=-1) / ours.norm(dim=-1)).median() < (0.005 if exact else 0.04)
    assert not (name in OWN_KERNELS and found["stood_in"])


def test_experts_that_vllm_would_skip_stop_it(outputs):
    assert "quantize it with --hardware" in torch.load(outputs / "refused/vllm.pt")["error"]
