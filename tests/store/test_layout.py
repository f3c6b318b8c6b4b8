"""Of the files in a folder, those that Transformers would load are read."""

import json

import pytest
import tiny
import torch
from safetensors.torch import save_file
from serving import serve
from transformers import AutoModelForCausalLM

import bitwright
from bitwright.store.layout import INDEX, SINGLE, read_checkpoint
from bitwright.store.tensors import StoredTensors

SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
ADAPTER = ["adapter_config.json", "adapter_model.safetensors"]


@pytest.fixture
def folder_of(dense, tmp_path):
    """Each set of weights, a file or an (index, shards) pair, has values of its own."""

    def make(*sets, absent=(), **settings):
        folder = tiny.edited(dense, tmp_path / "model", **settings)
        (folder / SINGLE).unlink()
        for number, one in enumerate(sets):
            index, files = (None, [one]) if isinstance(one, str) else one
            stored = {name: value * (number + 2) for name, value in tiny.tensors(dense).items()}
            places = {name: files[place % len(files)] for place, name in enumerate(stored)}
            for file in set(files) - set(absent):
                (folder / file).parent.mkdir(exist_ok=True)
                save_file({n: stored[n] for n in stored if places[n] == file}, folder / file, {"format": "pt"})
            if index:
                (folder / index).write_text(json.dumps({"metadata": {}, "weight_map": places}))
        return folder

    return make


def findings(folder):
    return [(finding.code, finding.severity) for finding in bitwright.audit(folder).findings]


@pytest.mark.parametrize(
    ("sets", "settings", "expected"),
    [
        ([(INDEX, SHARDS), SINGLE], {}, [("shard-surplus", "warning")]),
        ([(INDEX, SHARDS), SINGLE], {"absent": SHARDS}, [("index-stale", "error")]),
        ([(INDEX, SHARDS), SINGLE], {"absent": SHARDS[:1]}, [("index-stale", "error"), ("shard-surplus", "warning")]),
        (["consolidated.safetensors", (INDEX, SHARDS)], {}, []),
        (["model.fp16.safetensors", SINGLE], {}, [("shard-surplus", "warning")]),
        (
            [SINGLE, "tuned/a.safetensors"],
            {"transformers_weights": "tuned/a.safetensors"},
            [("shard-surplus", "warning")],
        ),
        (
            [SINGLE, ("b.safetensors.index.json", ["b1.safetensors", "b2.safetensors"])],
            {"transformers_weights": "b.safetensors.index.json"},
            [("shard-surplus", "warning")],
        ),
    ],
)
def test_the_values_are_those_that_transformers_loads(folder_of, sets, settings, expected):
    folder = folder_of(*sets, **settings)
    theirs = AutoModelForCausalLM.from_pretrained(folder).state_dict()
    ours = StoredTensors(read_checkpoint(folder).require_complete())
    assert ours.tensors and all(ours.load(name).equal(theirs[name]) for name in ours.tensors)
    assert findings(folder) == expected
    with serve(folder) as server:
        assert read_checkpoint(server.url).tensors == ours.tensors


@pytest.mark.parametrize("index", ["{", "[]", '{"weight_map": {"a": [1]}}'])
def test_a_broken_index_beside_the_single_file_is_only_a_finding(folder_of, index):
    folder = folder_of(SINGLE)
    (folder / INDEX).write_text(index)
    assert list(read_checkpoint(folder).shards) == [SINGLE] and findings(folder) == [("index-stale", "error")]


def test_without_an_index_spare_copies_are_passed_over(folder_of):
    folder = folder_of("consolidated.safetensors", "model.fp16.safetensors", (None, SHARDS))
    assert list(read_checkpoint(folder).require_complete().shards) == SHARDS


def test_a_spare_copy_does_not_stand_in_for_shards_yet_to_come(folder_of):
    folder = folder_of("consolidated.safetensors", (INDEX, SHARDS), absent=SHARDS)
    assert read_checkpoint(folder).missing_shards == SHARDS


@pytest.mark.parametrize("named", ["../model.safetensors", "pytorch_model.bin", ADAPTER[1], "absent.safetensors", 7])
def test_unusable_transformers_weights_are_refused(folder_of, named):
    with pytest.raises(bitwright.BitwrightError, match="transformers_weights"):
        read_checkpoint(folder_of(SINGLE, ADAPTER[1], transformers_weights=named))


def test_an_output_does_not_inherit_the_name_of_the_weights(folder_of, out):
    bitwright.quantize(folder_of("a.safetensors", transformers_weights="a.safetensors"), out, bits=8, effort="quick")
    assert "transformers_weights" not in tiny.config(out)


def test_an_adapter_is_neither_weights_nor_a_side_file(folder_of):
    folder = folder_of("weights.safetensors", ("model.safetensors.index.fp16.json", ["model.fp16.safetensors"]))
    save_file({"lora_A.weight": torch.ones(1)}, folder / ADAPTER[1])
    (folder / ADAPTER[0]).write_text("{}")
    checkpoint = read_checkpoint(folder)
    assert list(checkpoint.shards) == ["weights.safetensors"]
    assert not [file for file in checkpoint.side_files() if "adapter" in file or "index" in file]
    (folder / "model.fp16.safetensors").unlink()
    for file in ("weights.safetensors", "config.json"):
        (folder / file).unlink()
        with pytest.raises(bitwright.BitwrightError, match="an adapter, but no model"):
            read_checkpoint(folder)


def test_a_single_file_on_a_server_that_denies_absent_files(folder_of):
    folder = folder_of(SINGLE)
    with serve(folder, lambda request: not (folder / request.path[1:]).exists() and request.reply(403)) as server:
        assert bitwright.audit(server.url).passed


def test_an_index_may_add_files_to_the_single_one(folder_of):
    files = [SINGLE, "model_mtp.safetensors"]
    assert list(read_checkpoint(folder_of((INDEX, files))).shards) == files
