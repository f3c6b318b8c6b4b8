"""Copy a model in float16 with a head of its own, as most large models have, so that `--rotate` applies to it."""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path, help="a new one")
    given = parser.parse_args()
    given.folder.mkdir(parents=True)
    model = AutoModelForCausalLM.from_pretrained(given.model, dtype=torch.float16)
    model.config.tie_word_embeddings = False
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    model.save_pretrained(given.folder)
    AutoTokenizer.from_pretrained(given.model).save_pretrained(given.folder)


if __name__ == "__main__":
    main()
