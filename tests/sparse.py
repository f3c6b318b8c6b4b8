"""Checkpoints made of headers: the data is a hole in the file, but for the values that a test plants."""

import json
import math

import numpy as np

SIZES = {"F32": 4, "I32": 4, "U32": 4, "BF16": 2, "F16": 2, "F8_E4M3": 1, "U8": 1, "I64": 8}
LAYER_3 = np.linspace(33.985321044921875, 34.62297058105469, 174).astype(np.float32)


def write_shard(path, tensors):
    """Write a sparse safetensors file.

    `tensors` maps a name to (dtype, shape), (dtype, shape, bytes) or a float32 array.
    """
    header, planted, position = {}, {}, 0
    for name, entry in tensors.items():
        dtype, shape, *data = ("F32", entry.shape, entry.tobytes()) if isinstance(entry, np.ndarray) else entry
        size = SIZES[dtype] * math.prod(shape)
        header[name] = {"dtype": dtype, "shape": list(shape), "data_offsets": [position, position + size]}
        planted |= {position: data[0]} if data else {}
        position += size
    text = json.dumps(header, separators=(",", ":")).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for offset, data in planted.items():
            file.seek(8 + len(text) + offset)
            file.write(data)
        file.truncate(8 + len(text) + position)


def write(folder, config, tensors, shards=2):
    """Write a sparse checkpoint with an index and side files, and return its folder."""
    folder.mkdir(parents=True)
    names, weight_map = list(tensors), {}
    for number in range(shards):
        file = f"model-{number + 1:05d}-of-{shards:05d}.safetensors"
        chosen = names[number * len(names) // shards : (number + 1) * len(names) // shards]
        write_shard(folder / file, {name: tensors[name] for name in chosen})
        weight_map |= dict.fromkeys(chosen, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}, indent=2))
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text("{}")
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    return folder


def small_moe():
    """Return the config and tensors of a sound model, which has one dense layer and one of experts."""
    config = {
        "model_type": "glm4_moe",
        "architectures": ["Glm4MoeForCausalLM"],
        "num_hidden_layers": 2,
        "hidden_size": 256,
        "intermediate_size": 512,
        "moe_intermediate_size": 128,
        "vocab_size": 320,
        "n_routed_experts": 16,
        "num_experts_per_tok": 2,
        "tie_word_embeddings": False,
    }
    shapes = {"model.embed_tokens": (320, 256), "lm_head": (320, 256), "model.layers.1.mlp.gate": (16, 256)}
    for layer in range(2):
        shapes |= {f"model.layers.{layer}.self_attn.{part}_proj": (256, 256) for part in "qkvo"}
        shapes[f"model.layers.{layer}.input_layernorm"] = (256,)
    mlps = {"model.layers.0.mlp": 512} | {f"model.layers.1.mlp.experts.{expert}": 128 for expert in range(16)}
    for mlp, width in mlps.items():
        shapes |= {f"{mlp}.gate_proj": (width, 256), f"{mlp}.up_proj": (width, 256), f"{mlp}.down_proj": (256, width)}
    tensors = {f"{name}.weight": ("BF16", shape) for name, shape in shapes.items()}
    bias = np.random.default_rng(0).normal(0, 0.05, 16).astype(np.float32)
    return config, tensors | {"model.layers.1.mlp.gate.e_score_correction_bias": bias}


def pack(tensors, module, style, bits=4, group=64):
    """Replace a module's weight, in whatever packing it was, with the tensors of this one."""
    rows, columns = small_moe()[1][f"{module}.weight"][1]
    for name in [name for name in tensors if name.rpartition(".")[0] == module and "correction" not in name]:
        del tensors[name]
    words, groups = columns * bits // 32, columns // group
    grid = ("F16", (rows, groups))
    zeros = {"qzeros": ("I32", (groups, rows * bits // 32)), "scales": ("F16", (groups, rows))}
    leaves = {
        "float": {"weight": ("BF16", (rows, columns))},
        "gptq": {"qweight": ("I32", (words, rows)), **zeros},
        "awq": {"qweight": ("I32", (columns, rows * bits // 32)), **zeros},
        "mlx": {"weight": ("U32", (rows, words)), "scales": grid, "biases": grid},
        "compressed": {"weight_packed": ("I32", (rows, words)), "weight_scale": grid, "weight_shape": ("I64", (2,))},
        "fp8": {"weight": ("F8_E4M3", (rows, columns)), "weight_scale_inv": ("F32", (-(-rows // 128), columns // 128))},
    }
    tensors.update({f"{module}.{leaf}": entry for leaf, entry in leaves[style].items()})


def quantized_moe(style):
    """Return the config and tensors of that model as another tool would pack it."""
    config, tensors = small_moe()
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        pack(tensors, name.removesuffix(".weight"), {"auto-round": "gptq"}.get(style, style))
    weights = {"num_bits": 4, "group_size": 64}
    config["quantization" if style == "mlx" else "quantization_config"] = {
        "mlx": {"bits": 4, "group_size": 64},
        "gptq": {"quant_method": "gptq", "bits": 4, "group_size": 64},
        "awq": {"quant_method": "awq", "bits": 4, "group_size": 64, "modules_to_not_convert": ["lm_head"]},
        "auto-round": {
            "quant_method": "auto-round",
            "bits": 4,
            "group_size": 64,
            "block_name_to_quantize": "model.layers",
            "extra_config": {r".*model\.layers\.1\.mlp\.gate.*": {"bits": 16}},
        },
        "compressed": {
            "quant_method": "compressed-tensors",
            "ignore": ["lm_head", r"re:.*mlp\.gate$"],
            "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        },
        "fp8": {
            "quant_method": "fp8",
            "weight_block_size": [128, 128],
            "modules_to_not_convert": ["lm_head", "model.layers.1.mlp.gate", "model.layers.0.input_layernorm"],
        },
    }[style]
    return config, tensors


def glm_5_2(folder):
    """Write a checkpoint with GLM-5.2-FP8's names and shapes: 141 shards, 118,629 tensors, 76 selection biases."""
    hidden, tensors, random = 6144, {}, np.random.default_rng(0)

    def fp8(name, rows, columns):
        tensors[f"{name}.weight"] = "F8_E4M3", (rows, columns)
        tensors[f"{name}.weight_scale_inv"] = "F32", (-(-rows // 128), -(-columns // 128))

    def plain(parent, **shapes):
        tensors.update({f"{parent}.{name}.weight".lstrip("."): ("BF16", shape) for name, shape in shapes.items()})

    def mlp(name, width):
        for part, shape in (("gate", (width, hidden)), ("up", (width, hidden)), ("down", (hidden, width))):
            fp8(f"{name}.{part}_proj", *shape)

    plain("model", embed_tokens=(154880, hidden), norm=(hidden,))
    plain("", lm_head=(154880, hidden))
    indexed = [layer for layer in range(79) if layer < 3 or layer % 4 == 2]
    for layer in range(79):
        block = f"model.layers.{layer}"
        attention = f"{block}.self_attn"
        plain(block, input_layernorm=(hidden,), post_attention_layernorm=(hidden,))
        plain(attention, q_a_layernorm=(2048,), kv_a_layernorm=(512,))
        shapes = {"q_a_proj": (2048, hidden), "q_b_proj": (16384, 2048), "kv_a_proj_with_mqa": (576, hidden)}
        for part, shape in (shapes | {"kv_b_proj": (28672, 512), "o_proj": (hidden, 16384)}).items():
            fp8(f"{attention}.{part}", *shape)
        if layer in indexed:
            fp8(f"{attention}.indexer.wq_b", 4096, 2048)
            fp8(f"{attention}.indexer.wk", 128, hidden)
            plain(f"{attention}.indexer", k_norm=(128,), weights_proj=(32, hidden))
            tensors[f"{attention}.indexer.k_norm.bias"] = "BF16", (128,)
        if layer < 3:
            mlp(f"{block}.mlp", 12288)
            continue
        plain(f"{block}.mlp", gate=(256, hidden))
        tensors[f"{block}.mlp.gate.e_score_correction_bias"] = random.normal(34.4, 0.14, 256).astype(np.float32)
        for expert in ("shared_experts", *(f"experts.{number}" for number in range(256))):
            mlp(f"{block}.mlp.{expert}", 2048)
    plain("model.layers.78", eh_proj=(hidden, 2 * hidden), enorm=(hidden,), hnorm=(hidden,))
    plain("model.layers.78.shared_head", norm=(hidden,))
    kept = [name.removesuffix(".weight") for name in tensors if "norm" in name or ".gate." in name]
    config = {
        "model_type": "glm_moe_dsa",
        "num_hidden_layers": 78,
        "num_nextn_predict_layers": 1,
        "first_k_dense_replace": 3,
        "hidden_size": hidden,
        "vocab_size": 154880,
        "num_attention_heads": 64,
        "num_key_value_heads": 64,
        "n_routed_experts": 256,
        "num_experts_per_tok": 8,
        "n_group": 1,
        "topk_group": 1,
        "indexer_types": ["full" if layer in indexed else "shared" for layer in range(78)],
        "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128], "modules_to_not_convert": kept},
    }
    return write(folder, config, tensors, shards=141)
