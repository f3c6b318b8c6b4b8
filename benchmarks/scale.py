"""Time and peak memory of quantizing a generated float32 mixture-of-experts checkpoint.

python benchmarks/scale.py FOLDER TEXT --layers 60
"""

import argparse
import json
import resource
import subprocess
import sys
import time
from pathlib import Path

import torch
from transformers import AutoTokenizer

from bitwright.store.writer import ShardWriter

TOKENIZER, VOCABULARY = "HuggingFaceTB/SmolLM2-135M-Instruct", 49_152


def generate(folder: Path, layers: int, experts: int, width: int, hidden: int) -> None:
    """Write a random Qwen3 mixture of experts a tensor at a time, so that it need not fit in memory."""
    folder.mkdir(parents=True)
    writer, noise = ShardWriter(folder, {"format": "pt"}), torch.randn(1 << 25)

    def add(name: str, *shape: int) -> None:
        count = torch.Size(shape).numel()
        start = int(torch.randint(len(noise) - count, ()))
        values = noise[start : start + count].view(shape) * shape[-1] ** -0.5
        writer.add({f"{name}.weight": [torch.ones_like(values) if len(shape) == 1 else values]})

    add("model.embed_tokens", VOCABULARY, hidden)
    add("model.norm", hidden)
    for block in (f"model.layers.{layer}" for layer in range(layers)):
        add(f"{block}.mlp.gate", experts, hidden)
        for part in "qkvo":
            add(f"{block}.self_attn.{part}_proj", hidden, hidden)
        for norm in ("input_layernorm", "post_attention_layernorm", "self_attn.q_norm", "self_attn.k_norm"):
            add(f"{block}.{norm}", 64 if "self_attn" in norm else hidden)
        for expert in (f"{block}.mlp.experts.{expert}" for expert in range(experts)):
            add(f"{expert}.gate_proj", width, hidden)
            add(f"{expert}.up_proj", width, hidden)
            add(f"{expert}.down_proj", hidden, width)
    writer.finish()
    config = {
        "model_type": "qwen3_moe",
        "num_hidden_layers": layers,
        "num_experts": experts,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": width,
        "hidden_size": hidden,
        "head_dim": 64,
        "num_attention_heads": hidden // 64,
        "num_key_value_heads": hidden // 64,
        "vocab_size": VOCABULARY,
        "tie_word_embeddings": True,
    }
    (folder / "config.json").write_text(json.dumps(config))
    AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder for the checkpoint and its output")
    parser.add_argument("text", nargs="?", help="calibration text; without it, dynamic FP8 at quick effort")
    for name, default in (("layers", 6), ("experts", 256), ("width", 256), ("hidden", 256)):
        parser.add_argument(f"--{name}", type=int, default=default)
    given = parser.parse_args()
    source, output = given.folder / "source", given.folder / "output"
    generate(source, given.layers, given.experts, given.width, given.hidden)
    options = ["--bpw", "4.5", "--calibration", given.text, "--tokens", "8192", "--max-memory", "3GB"]
    options = options if given.text else ["--to", "compressed-tensors", "--bits", "fp8", "--effort", "quick"]
    start = time.monotonic()
    command = [sys.executable, "-m", "bitwright", "quantize", str(source), "-o", str(output), *options]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    size = sum(file.stat().st_size for file in source.glob("*.safetensors"))
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
    print(f"{size / 1e9:.2f} GB source: {time.monotonic() - start:.0f} s, peak {peak / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
