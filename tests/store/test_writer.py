import json

import pytest
import torch
from safetensors.torch import load_file

from bitwright.errors import BitwrightError
from bitwright.sizes import parse_size
from bitwright.store.layout import read_checkpoint
from bitwright.store.tensors import StoredTensors
from bitwright.store.writer import ShardWriter


def test_shards_load_in_safetensors_aligned_and_indexed(tmp_path):
    modules = [
        {f"{i}.codes": torch.arange(7, dtype=torch.uint8), f"{i}.scales": torch.randn(3, 5).bfloat16().T}
        | {f"{i}.shape": torch.tensor([i, 2]), f"{i}.scalar": torch.tensor(1.5)}
        for i in range(5)
    ]
    writer = ShardWriter(tmp_path, {"format": "pt"}, shard_bytes=100)
    for module in modules:
        writer.add({name: value.split(2) if value.dim() else [value] for name, value in module.items()})
    writer.finish()
    (tmp_path / "config.json").write_text("{}")
    files = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    ours = StoredTensors(read_checkpoint(tmp_path).require_complete())
    assert len(set(files.values())) == 3 and len(list(tmp_path.iterdir())) == 5
    for module in modules:
        assert len({files[name] for name in module}) == 1
        for name, value in module.items():
            assert load_file(tmp_path / files[name])[name].equal(value) and ours.load(name).equal(value)
            assert ours.tensors[name].start % value.element_size() == 0


@pytest.mark.parametrize(
    ("text", "count"), [("700MB", 7 * 10**8), ("4,5 GB", 45 * 10**8), ("4500MiB", 4500 << 20), ("12", 12), ("2g", 2e9)]
)
def test_sizes(text, count):
    assert parse_size(text) == count


def test_an_ambiguous_comma_is_refused():
    with pytest.raises(BitwrightError, match="decimals or thousands"):
        parse_size("4,500MB")
