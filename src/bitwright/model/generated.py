"""A checkpoint of random weights in a model's shapes, for trying and timing a device without a download."""

from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from bitwright.model.graph import graph_of
from bitwright.model.skeleton import Config
from bitwright.store.layout import CONFIG
from bitwright.store.writer import ShardWriter
from bitwright.textfiles import write_json

_POOL = 1 << 24


def generate_checkpoint(folder: Path, config: Config) -> Path:
    """In bfloat16. Its tokens are bytes, so the vocabulary must be 256 or more."""
    folder.mkdir(parents=True)
    graph, writer = graph_of(config), ShardWriter(folder, {"format": "pt"})
    generator = torch.Generator().manual_seed(0)
    for name, shape in graph.shapes.items():
        if name not in graph.ties:
            count = torch.Size(shape).numel()
            pool = torch.randn(min(count, _POOL + 1), generator=generator)  # an odd length, so that no rows repeat
            pool = pool * shape[-1] ** -0.5 if len(shape) > 1 else 1 + 0.1 * pool
            writer.add({name: [pool.bfloat16().repeat(-(-count // len(pool)))[:count].view(shape)]})
    writer.finish()
    write_json(folder / CONFIG, config | {"dtype": "bfloat16"})
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast"})
    return folder
