"""llama.cpp's importance matrices are read in both formats, and ours is written in the current one."""

import shutil
import struct
import subprocess

import gguf
import numpy as np
import pytest
import torch
from running import Listener, cli, decoded, open_source

import bitwright
from bitwright.formats.gguf.format import Gguf
from bitwright.formats.gguf.importance import read_importance, write_importance
from bitwright.formats.options import Options

DOWN = "model.layers.0.mlp.down_proj.weight"


def older(path, sums):
    entries = [
        struct.pack("<i", len(name)) + name.encode() + struct.pack("<ii", 3, len(values)) + values.numpy().tobytes()
        for name, values in sums.items()
    ]
    path.write_bytes(struct.pack("<i", len(entries)) + b"".join(entries) + struct.pack("<ii", 3, 4) + b"text")
    return path


@pytest.fixture(scope="module")
def saved(moe, text, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved") / "out"
    return bitwright.quantize(moe, folder, to="gguf", bits="Q4_0", calibration=text, tokens=256, save_imatrix=True)


def test_a_saved_matrix_has_each_blocks_tensors_and_is_no_part_of_the_model(saved):
    model = {tensor.name: tensor for tensor in gguf.GGUFReader(saved.output / "model.gguf").tensors}
    sums = {tensor.name: tensor.data for tensor in gguf.GGUFReader(saved.output / "imatrix.gguf").tensors}
    quantized = [
        name for name, tensor in model.items() if name.startswith("blk.") and tensor.tensor_type.name == "Q4_0"
    ]
    assert any("exps" in name for name in quantized)
    for name in quantized:
        columns, _, *experts = model[name].shape.tolist()
        assert sums[f"{name}.in_sum2"].shape == (*(experts or [1]), columns)
        assert np.allclose((sums[f"{name}.in_sum2"] / sums[f"{name}.counts"]).mean(-1), 1, atol=1e-4)
    assert list(saved.files) == ["model.gguf"] and "imatrix.gguf" in saved.manifest.written
    assert bitwright.inspect(saved.output).consistent


def test_both_formats_give_the_same_weights_without_text(moe, saved, tmp_path):
    current = saved.output / "imatrix.gguf"
    dat = older(tmp_path / "imatrix.dat", read_importance(current).sums)
    for file in (current, dat):
        listener = Listener()
        result = bitwright.quantize(
            moe, tmp_path / file.suffix[1:], to="gguf", bits="Q4_0", imatrix=file, reporter=listener
        )
        assert "Measuring" not in listener.stages and result.manifest.imatrix.name == file.name
        assert f"--imatrix {file.name}" in (result.output / "README.md").read_text()
    assert (tmp_path / "gguf/model.gguf").read_bytes() == (tmp_path / "dat/model.gguf").read_bytes()


def test_the_columns_that_it_names_are_rounded_more_closely(dense, tmp_path):
    W = decoded(dense, DOWN)
    errors = []
    for column in (0, 1):
        sums = torch.ones(W.shape[1])
        sums[column::32] = 1e4
        file = older(tmp_path / "imatrix.dat", {"blk.0.ffn_down.weight": sums})
        listener = Listener()
        settings = {"to": "gguf", "bits": "Q4_0", "imatrix": file, "work_dir": tmp_path / "work", "reporter": listener}
        output = bitwright.quantize(dense, tmp_path / str(column), **settings).output
        assert any("imatrix.dat lacks" in notice for notice in listener.notices)
        (tensor,) = (t for t in gguf.GGUFReader(output / "model.gguf").tensors if t.name == "blk.0.ffn_down.weight")
        error = (torch.from_numpy(gguf.dequantize(tensor.data, tensor.tensor_type)) - W).square()
        errors.append([error[:, 0::32].mean(), error[:, 1::32].mean()])
    assert errors[0][0] < errors[1][0] / 4 and errors[1][1] < errors[0][1] / 4


def test_a_matrix_with_peaked_inputs_is_priced_higher_within_a_bound(dense, tmp_path):
    def losses(peak):
        flat = torch.ones(decoded(dense, DOWN).shape[1])
        peaked = flat.index_fill(0, torch.tensor([0]), peak)
        file = older(tmp_path / "imatrix.dat", {"blk.0.ffn_down.weight": peaked, "blk.1.ffn_down.weight": flat})
        plan = bitwright.quantize(dense, tmp_path / str(peak), to="gguf", bits="Q4_0", imatrix=file).plan
        return {tensor.name: tensor.predicted_loss for tensor in plan.tensors}

    even, raised = losses(1.0), losses(1e6)
    assert {name for name in even if raised[name] != even[name]} == {DOWN}
    assert 1.5 < raised[DOWN] / even[DOWN] <= 4


@pytest.mark.families
def test_columns_that_the_converter_reorders_come_back_in_the_sources_order(source_of, tmp_path):
    inventory = open_source(source_of("qwen3_5")).inventory
    layout = Gguf(inventory, Options()).layout
    groups = {name: weight for name, (weight, *_) in inventory.input_groups().items() if weight.writer}
    diagonals = {name: torch.rand(weight.matrices, weight.shape[-1]) for name, weight in groups.items()}
    write_importance(tmp_path / "i.gguf", diagonals, layout, inventory, "text", torch.Size((1, 1)))
    matrix = read_importance(tmp_path / "i.gguf")
    assert all(sums.equal(diagonals[name]) for name, sums in matrix.by_input_group(layout, inventory).items())
    name, place = next((name, place) for name, (place, *_) in layout.places.items() if place.part.columns is not None)
    assert matrix.sums[place.stored.name].equal(diagonals[inventory.weights[name].input_group][0, place.part.columns])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not an importance matrix"),
        (b"Some calibration text, given by mistake.", "not an importance matrix"),
        ({"blk.0.ffn_down.weight": torch.ones(7)}, "for another model"),
        ({"blk.0.other.weight": torch.ones(7)}, "other tensors"),
        ({"blk.0.ffn_down.weight": torch.tensor([float("nan")])}, "not finite"),
    ],
)
def test_a_wrong_file_is_refused(dense, out, tmp_path, content, message):
    file = tmp_path / "imatrix.dat"
    file.write_bytes(content) if isinstance(content, bytes) else older(file, content)
    with pytest.raises(bitwright.BitwrightError, match=message):
        bitwright.quantize(dense, out, to="gguf", imatrix=file)
    assert not out.exists()


def test_a_model_or_half_a_file_is_no_importance_matrix(saved, tmp_path):
    data = (saved.output / "imatrix.gguf").read_bytes()
    (tmp_path / "half.gguf").write_bytes(data[: -len(data) // 8])
    for file in (saved.output / "model.gguf", tmp_path / "half.gguf"):
        with pytest.raises(bitwright.BitwrightError, match="not an importance matrix"):
            read_importance(file)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--to mlx --imatrix i.gguf", "--to gguf"),
        ("--to gguf --imatrix i.gguf --calibration a.txt", "takes the place of measuring"),
        ("--to gguf --imatrix i.gguf --hadamard 64", "rotated matrix"),
        ("--to gguf --save-imatrix --effort quick", "--effort standard"),
        ("--to gguf --save-imatrix --rotate", "would not fit"),
    ],
)
def test_options_that_would_be_ignored_are_refused(dense, out, arguments, message):
    assert message in " ".join(cli("quantize", dense, "-o", out, *arguments.split(), code=2).stderr.split())


@pytest.mark.system
@pytest.mark.skipif(not shutil.which("llama-quantize"), reason="llama.cpp is not installed")
def test_llama_quantize_takes_ours(moe, saved, tmp_path):
    source = bitwright.quantize(moe, tmp_path / "float", to="gguf", like="F32", effort="quick").output / "model.gguf"
    for name, more in {"plain": [], "ours": ["--imatrix", saved.output / "imatrix.gguf"]}.items():
        command = ["llama-quantize", "--allow-requantize", *more, source, tmp_path / f"{name}.gguf", "Q4_0", "1"]
        subprocess.run(command, capture_output=True, check=True)
    plain, ours = ({t.name: t.data for t in gguf.GGUFReader(tmp_path / f"{n}.gguf").tensors} for n in ("plain", "ours"))
    assert not np.array_equal(plain["blk.0.ffn_up_exps.weight"], ours["blk.0.ffn_up_exps.weight"])
