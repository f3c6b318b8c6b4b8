"""What each GGUF type costs llama.cpp: this processor's section of `formats/gguf/speeds.toml`.

    python benchmarks/type_speeds.py >> src/bitwright/formats/gguf/speeds.toml

It needs the `llama-bench` of a native build on the PATH. Each figure is the best of a few runs on one thread, of a
model that is little else than matrices of that type.
"""

import json
import math
import subprocess
import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np
import torch

from bitwright.codecs.ggml import ggml_codec
from bitwright.codecs.scheme import GGUF_TYPES
from bitwright.solver.hessian import BlockLDL

HIDDEN, VOCABULARY, EXPERTS, CHOSEN = 1024, 64, 32, 8
#: Layers, an MLP's width, and the tokens of the prompt.
DENSE, SPARSE = (3, 8192, 128), (2, 512, 512)


def rows_of(kind, width):
    """Return 32 random rows of a width, as the bytes of a GGUF type."""
    W = 0.02 * torch.randn(1, 32, width)
    if kind in ("F16", "BF16"):
        return W[0].to(torch.float16 if kind == "F16" else torch.bfloat16).view(torch.uint8).numpy()
    codec = ggml_codec(kind)
    rounded, _ = codec.search(W, codec.outer_scales(W), BlockLDL.diagonal(torch.ones(1, width)))
    return codec.encode(rounded[0])["blocks"].numpy()


def write(path, kind, layers, width, stack):
    """Write a model with narrow attention, and return the number of weights that a token meets."""
    writer, met = gguf.GGUFWriter(path, "llama"), 0
    settings = {"block_count": layers, "embedding_length": HIDDEN, "feed_forward_length": width, "head_count": 4}
    settings |= {"key_length": 64, "value_length": 64, "context_length": 1024, "vocab_size": VOCABULARY}
    settings |= {"expert_count": EXPERTS, "expert_used_count": CHOSEN} if stack else {}
    for key, value in (settings | {"layer_norm_rms_eps": 1e-5, "tokenizer_model": "none"}).items():
        getattr(writer, f"add_{key}")(value)
    floats = {"token_embd": (VOCABULARY, HIDDEN), "output_norm": (HIDDEN,)}
    for layer in range(layers):
        floats |= {f"blk.{layer}.{name}_norm": (HIDDEN,) for name in ("attn", "ffn")}
        floats |= {f"blk.{layer}.ffn_gate_inp": (EXPERTS, HIDDEN)} if stack else {}
        shapes = {f"attn_{part}": (256, HIDDEN) for part in "qkv"} | {"attn_output": (HIDDEN, 256)}
        for part, shape in {"gate": (width, HIDDEN), "up": (width, HIDDEN), "down": (HIDDEN, width)}.items():
            shapes[f"ffn_{part}{'_exps' if stack else ''}"] = (*stack, *shape)
        for name, shape in shapes.items():
            rows = rows_of(kind, shape[-1])
            data = rows[np.random.default_rng(0).integers(len(rows), size=shape[:-1])]
            writer.add_tensor(f"blk.{layer}.{name}.weight", data, raw_dtype=gguf.GGMLQuantizationType[kind.upper()])
            met += math.prod(shape[-2:]) * (CHOSEN if len(shape) == 3 else 1)
    for name, shape in floats.items():
        writer.add_tensor(f"{name}.weight", torch.randn(shape).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return met


def picoseconds(kind, layers, width, tokens, stack):
    """Return the time for each weight that a token meets, in a prompt and in generating."""
    with tempfile.TemporaryDirectory() as folder:
        met = write(Path(folder, "model.gguf"), kind, layers, width, stack)
        command = ["llama-bench", "-m", f"{folder}/model.gguf", "-t", 1, "-p", tokens, "-n", 32, "-r", 3, "--no-warmup"]
        runs = json.loads(subprocess.check_output([*map(str, command), "-o", "json"], stderr=subprocess.DEVNULL))
    return [round(1e12 / max(run["samples_ts"]) / met, 1) for run in runs]


if __name__ == "__main__":
    print(f"\n[{torch.backends.cpu.get_cpu_capability()}]")
    for kind in sys.argv[1:] or [*(scheme.name for scheme in GGUF_TYPES), "F16", "BF16"]:
        print(f"{kind.upper()} = {[picoseconds(kind, *DENSE, ()), picoseconds(kind, *SPARSE, (EXPERTS,))]}", flush=True)
