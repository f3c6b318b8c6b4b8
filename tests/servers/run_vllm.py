"""`python run_vllm.py IDS FOLDER...`, in vLLM's environment, leaves a `vllm.pt` in each folder.

It holds the log-probabilities after each token but the last and the layers that had a stand-in, or else an error. For a
folder with an `examples.json`, it holds the outputs of those, from the function that `compare --runtime` calls.
"""

import gc
import json
import os
import runpy
import sys
import traceback
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

# One process, on loopback, that reports to no one.
os.environ |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
os.environ |= dict.fromkeys(("VLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "HF_HUB_OFFLINE", "TORCHDYNAMO_DISABLE"), "1")
os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"

import torch

# PyPI's torchvision is built for CUDA, so its operators are absent, and importing it needs these two.
for name in ("nms", "qnms"):
    torch.library.define(f"torchvision::{name}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")


def prepare():
    import stand_ins
    from vllm.model_executor.models import registry
    from vllm.model_executor.models.interfaces import SupportsMultiModal

    stand_ins.install()
    registry._run_in_subprocess = lambda inspect: inspect()  # which would import everything again for each family
    # No image is given, for which vLLM would skip the towers. They must load too.
    SupportsMultiModal._mark_tower_model = lambda *args, **kwargs: torch.no_grad()


def run(folder, ids):
    from vllm import LLM, SamplingParams

    small = {"max_model_len": 64, "kv_cache_memory_bytes": 1 << 26, "gpu_memory_utilization": 0.05, "max_num_seqs": 2}
    text = {"language_model_only": True, "skip_tokenizer_init": True, "enable_prefix_caching": False}
    dtype = json.loads((folder / "config.json").read_text()).get("dtype", "bfloat16")
    llm = LLM(str(folder), dtype=dtype, enforce_eager=True, max_logprobs=-1, **small, **text)
    asked = SamplingParams(max_tokens=1, prompt_logprobs=-1, detokenize=False)
    outputs = llm.generate([{"prompt_token_ids": row} for row in ids.tolist()], asked, use_tqdm=False)
    scores = [
        [[logprobs[token].logprob for token in sorted(logprobs)] for logprobs in out.prompt_logprobs[1:]]
        for out in outputs
    ]
    (stood_in,) = llm.apply_model(
        lambda model: [name for name, module in model.named_modules() if "stood_in" in vars(module)]
    )
    return {"scores": torch.tensor(scores), "stood_in": stood_in}


def run_examples(folder):
    import vllm

    script = runpy.run_path(str(Path(__file__).parents[2] / "src/bitwright/evaluate/stream_logits.py"))
    embeds = "embedder" in folder.name
    small = partial(
        vllm.LLM, max_model_len=256, kv_cache_memory_bytes=1 << 26, gpu_memory_utilization=0.05, dtype="bfloat16"
    )
    with patch.object(vllm, "LLM", small):
        output = script["load_vllm_readout"](str(folder), SimpleNamespace(embeds=embeds))
    return {
        "outputs": torch.cat(
            [torch.tensor(output(texts)) for texts in json.loads((folder / "examples.json").read_text())]
        )
    }


if __name__ == "__main__":
    prepare()
    from vllm.distributed import cleanup_dist_env_and_memory

    for path in map(Path, sys.argv[2:]):
        try:
            result = run_examples(path) if (path / "examples.json").exists() else run(path, torch.load(sys.argv[1]))
        except Exception:  # noqa: BLE001 - reported by the test of that folder
            result = {"error": traceback.format_exc()[-2500:]}
        torch.save(result, path / "vllm.pt")
        cleanup_dist_env_and_memory()
        gc.freeze()  # vLLM collects several times for each model
