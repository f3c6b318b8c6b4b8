"""Score compressed-tensors checkpoints in Transformers, which rounds their activations as their configs say.

python benchmarks/peers/scoring.py SOURCE ARTIFACT... --text prose=wiki.test.raw --text code=code.txt
"""

import argparse
import json
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from bitwright.backend.matmul import fast_matmul


@torch.no_grad()
@fast_matmul()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("artifacts", nargs="+")
    parser.add_argument("--text", action="append", required=True, metavar="KIND=FILE")
    parser.add_argument("--windows", type=int, default=16)
    parser.add_argument("--length", type=int, default=256)
    given = parser.parse_args()
    tokenizer, texts = AutoTokenizer.from_pretrained(given.source), {}
    source = AutoModelForCausalLM.from_pretrained(given.source, dtype=torch.float32)
    for kind, file in (pair.split("=", 1) for pair in given.text):
        text = Path(file).read_text(encoding="utf-8")
        ids = torch.tensor(tokenizer(text, add_special_tokens=False, verbose=False).input_ids)
        starts = torch.linspace(0, len(ids) - given.length, given.windows).long()
        windows = [ids[None, start : start + given.length] for start in starts]
        texts[kind] = [(window, source(window, use_cache=False).logits.log_softmax(-1)) for window in windows]
    for artifact in given.artifacts:
        model, found = AutoModelForCausalLM.from_pretrained(artifact, dtype=torch.float32, device_map="cpu"), {}
        model.hf_quantizer.compressor.decompress_model(model)  # NVFP4 comes out in bfloat16
        torch.nn.Module.float(model)
        for kind, pairs in texts.items():
            each = [(p.exp() * (p - model(window).logits.log_softmax(-1))).sum(-1).mean() for window, p in pairs]
            found[kind] = round(float(torch.stack(each).mean()), 5)
        print(json.dumps({"artifact": artifact} | found), flush=True)


if __name__ == "__main__":
    main()
