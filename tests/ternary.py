"""Ternary sources: a float model, and one of Prism's rotated MLX packs."""

import json

import tiny
import torch
from safetensors.torch import save_file

import bitwright
from bitwright.codecs.packing import pack_bits


def trits(shape):
    """Return random codes 0, 1 and 2 of a shape, and a scale for each 128 columns."""
    codes = torch.randint(3, shape, dtype=torch.uint8)
    return codes, ((torch.rand(shape[0], shape[1] // 128) + 0.5) * shape[1] ** -0.5).half()


def is_language_matrix(name, value):
    return value.dim() == 2 and not any(part in name for part in ("vis", "in_proj_a", "in_proj_b"))


def float_model(source, folder):
    """Copy a checkpoint, with ternary values in its language model's matrices."""

    def make_ternary(stored):
        for name, value in stored.items():
            if is_language_matrix(name, value) and value.shape[1] % 128 == 0:
                codes, scales = trits(value.shape)
                value.copy_((codes.float() - 1) * scales.repeat_interleave(128, 1))

    return tiny.edited(source, folder, make_ternary)


def prism_pack(source, folder, signs_in_sidecar):
    """Write a rotated ternary pack, and return the plain weights that it stands for, by their MLX names."""
    bitwright.quantize(source, folder, bits="float", effort="quick")
    stored, plain, rotated = tiny.tensors(folder), {}, []
    signs = torch.randint(2, (512,)) * 2.0 - 1
    H = torch.tensor([[(-1.0) ** (i & j).bit_count() for j in range(512)] for i in range(512)]) / 512**0.5
    for name, value in list(stored.items()):
        if is_language_matrix(name, value) and value.shape[1] == 512:
            (codes, scales), module = trits(value.shape), name.removesuffix(".weight")
            stored |= {
                name: pack_bits(codes, 2).view(torch.uint32),
                f"{module}.scales": scales,
                f"{module}.biases": -scales,
            }
            stored |= {} if signs_in_sidecar else {f"{module}.signs": signs.clone()}
            plain[name] = (codes.float() - 1) * scales.repeat_interleave(128, 1) @ H * signs
            rotated.append(name)
    for file in (*folder.glob("bitwright_*"), *folder.glob("model.*")):
        file.unlink()
    save_file(stored, folder / "model.safetensors", {"format": "mlx"})
    config = tiny.config(folder) | {
        "model_type": "prism_hadamard_qwen35",
        "quantization": {"bits": 2, "group_size": 128},
    }
    sidecar = {
        "version": 1,
        "block_size": 512,
        "gdn_v_grouped": True,
        "weight_names": [name for name in rotated if "embed" not in name],
        "inverse_weight_names": [name for name in rotated if "embed" in name],
        "sign_widths": [4, 512],
        "sign_values": [1, 1, 1, 1, *signs.tolist()],
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "hadamard.json").write_text(
        json.dumps({f"prism.hadamard.{key}": value for key, value in sidecar.items()})
    )
    return plain
