"""Tiny checkpoints, and ways to read them that share no code with the product."""

import copy
import json
import random
import shutil

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

VOCABULARY = 320
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "rope_theta": 37.0,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
SETTINGS = {
    "llama": {"intermediate_size": 128, "tie_word_embeddings": False},
    "granitemoe": {
        "intermediate_size": 96,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "tie_word_embeddings": True,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.7,
        "attention_multiplier": 0.2,
        "logits_scaling": 2.0,
    },
}
_EXPERTS = {"intermediate_size": 128, "moe_intermediate_size": 96, "num_experts_per_tok": 2}
_GROUPED = _EXPERTS | {"n_routed_experts": 8, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
_LATENT = _GROUPED | {
    "num_key_value_heads": 4,
    "q_lora_rank": 64,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
}
_INDEXED = _LATENT | {"index_n_heads": 2, "index_head_dim": 32, "index_topk": 64}
SETTINGS |= {
    "deepseek_v3": _LATENT,
    "deepseek_v32": _INDEXED,
    "dots1": _GROUPED | {"n_shared_experts": 1},
    "ernie4_5_moe": {"intermediate_size": 128, "moe_intermediate_size": 96, "moe_num_experts": 8, "moe_k": 2},
    "glm4_moe": _GROUPED | {"head_dim": 16, "num_nextn_predict_layers": 0},
    "glm4_moe_lite": _LATENT,
    "glm_moe_dsa": _INDEXED,
    "gpt_oss": {"intermediate_size": 96, "num_local_experts": 8, "num_experts_per_tok": 2, "head_dim": 16},
    "lfm2_moe": _EXPERTS | {"num_experts": 8, "num_dense_layers": 1, "layer_types": ["conv", "full_attention"]},
    "minimax_m2": {"intermediate_size": 96, "num_local_experts": 8, "num_experts_per_tok": 2, "head_dim": 16},
    "mixtral": {"intermediate_size": 96, "num_local_experts": 8, "num_experts_per_tok": 2},
    "olmoe": {"intermediate_size": 96, "num_experts": 8, "num_experts_per_tok": 2},
    "qwen3_moe": _EXPERTS | {"num_experts": 8},
    "solar_open": _GROUPED | {"head_dim": 16},
}
_DENSE = {"intermediate_size": 128}
_SLIDING = {"head_dim": 16, "sliding_window": 8}
_HYBRID = {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {"rope_theta": 37.0, "partial_rotary_factor": 0.5, "mrope_section": [4, 2, 2]},
}
# mlx-lm always truncates YaRN's range of dimensions, which this family's default does not.
_YARN = {"rope_type": "yarn", "rope_theta": 37.0, "factor": 4.0, "original_max_position_embeddings": 16}
SETTINGS["gpt_oss"] |= _SLIDING | {"rope_parameters": _YARN}
SETTINGS |= {
    **dict.fromkeys(("mistral", "qwen2", "helium"), _DENSE | {"head_dim": 16}),
    "qwen3": _DENSE | {"head_dim": 32},
    "gemma3_text": _DENSE | _SLIDING | {"layer_types": ["sliding_attention", "full_attention"]},
    "lfm2": _DENSE | {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "qwen3_5_text": _DENSE | _HYBRID,
    "qwen3_5_moe_text": _EXPERTS | _HYBRID | {"num_experts": 8, "shared_expert_intermediate_size": 64},
    "qwen3_vl_moe_text": SETTINGS["qwen3_moe"]
    | {"head_dim": 16, "rope_parameters": {"rope_theta": 37.0, "mrope_section": [4, 2, 2]}},
}
IMAGE, IMAGE_START, IMAGE_END, VIDEO = range(VOCABULARY - 4, VOCABULARY)
_QWEN_TOKENS = {
    "image_token_id": IMAGE,
    "video_token_id": VIDEO,
    "vision_start_token_id": IMAGE_START,
    "vision_end_token_id": IMAGE_END,
}
_QWEN_TOWER = {"depth": 2, "hidden_size": 64, "intermediate_size": 100, "num_heads": 2, "out_hidden_size": 64}
_QWEN_TOWER |= {"patch_size": 4, "num_position_embeddings": 16}
_SIGLIP = {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 100, "num_attention_heads": 2}
_SIGLIP |= {"patch_size": 4, "image_size": 16}
#: Per vision-language family: its language model, its tower, and its other settings.
TOWERS = {
    "qwen3_5": ("qwen3_5_text", _QWEN_TOWER, _QWEN_TOKENS),
    "qwen3_5_moe": ("qwen3_5_moe_text", _QWEN_TOWER, _QWEN_TOKENS),
    "qwen3_vl_moe": ("qwen3_vl_moe_text", _QWEN_TOWER | {"deepstack_visual_indexes": [0]}, _QWEN_TOKENS),
    "idefics3": ("llama", _SIGLIP, {"image_token_id": IMAGE, "scale_factor": 2, "pad_token_id": 1}),
    "gemma3": (
        "gemma3_text",
        _SIGLIP | {"vision_use_head": False},
        {
            "image_token_index": IMAGE,
            "boi_token_index": IMAGE_START,
            "eoi_token_index": IMAGE_END,
            "mm_tokens_per_image": 4,
        },
    ),
}
FAMILIES = [
    *("llama", "mistral", "qwen2", "qwen3", "gemma3_text", "lfm2", "qwen3_5_text", "qwen3_5_moe_text"),
    *("granitemoe", "mixtral", "olmoe", "qwen3_moe", "lfm2_moe", "gpt_oss", "deepseek_v3", "glm4_moe", "glm_moe_dsa"),
    *TOWERS,
]
#: Other fixtures that tests share: a family, and what differs.
VARIANTS = {
    "glm_shared": ("glm_moe_dsa", {"indexer_types": ["full", "shared"], "index_topk": 8}),
    "wide_vl": ("qwen3_5", {"hidden_size": 512, "intermediate_size": 512, "dtype": torch.float16}),
}
_GEMMA4 = _DENSE | _SLIDING | {"global_head_dim": 32, "vocab_size_per_layer_input": VOCABULARY, "num_hidden_layers": 4}
_GEMMA4 |= {"layer_types": ["sliding_attention", "full_attention"] * 2, "hidden_size_per_layer_input": 32}
_MAMBA = {"mamba_num_heads": 4, "mamba_head_dim": 32, "ssm_state_size": 16, "n_groups": 2, "chunk_size": 8}
_STREAMS = {"head_dim": 32, "num_key_value_heads": 1, "q_lora_rank": 32, "o_lora_rank": 32, "o_groups": 2}
_STREAMS |= {"index_n_heads": 2, "index_head_dim": 32, "sliding_window": 8, "partial_rotary_factor": 0.5}
SETTINGS |= {
    "opt": {"ffn_dim": 128, "word_embed_proj_dim": 64},
    "gemma4_text": _GEMMA4 | {"num_kv_shared_layers": 2, "final_logit_softcapping": 3.0},
    "llama4_text": _DENSE | {"head_dim": 16, "intermediate_size_mlp": 128, "num_local_experts": 8},
    "nemotron_h": _GROUPED | _MAMBA | {"hybrid_override_pattern": "ME*", "num_hidden_layers": 3, "head_dim": 16},
    "deepseek_v4": _STREAMS | {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 96},
    "ergo": _EXPERTS | {"num_experts": 8, "head_dim": 16, "mlp_layer_types": ["dense", "sparse"]},
}
SETTINGS["phi3"] = _DENSE | {"pad_token_id": 1}
SETTINGS["gemma2"] = _DENSE | {"head_dim": 16, "query_pre_attn_scalar": 16}
SETTINGS["ergo"] |= {"first_dense_intermediate_size": 128, "shared_intermediate_size": 64}
SETTINGS["nemotron_h"] |= {"moe_shared_expert_intermediate_size": 64}
SETTINGS["deepseek_v4"] |= {"compress_ratios": [0, 4], "num_hash_layers": 0}
VARIANTS["gemma4_moe"] = (
    "gemma4_text",
    {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 96},
)
#: Shared keys, per-layer tables, experts behind a norm or without a gate, several residual streams, and the like.
UNUSUAL = ["opt", "gemma4_text", "gemma4_moe", "llama4_text", "nemotron_h", "deepseek_v4", "ergo"]
IDS = torch.randint(IMAGE, (2, 24), generator=torch.Generator().manual_seed(1))


def words(count, seed=0):
    """Return so many random words, with accents, digits and line breaks among them."""
    chooser = random.Random(seed)
    syllables = ["ka", "to", "mi", "ré", "su", "lon", "ver", "the", "qu", "中", "7", "x_", "Z", ".", "\n"]
    return " ".join("".join(chooser.choices(syllables, k=chooser.randint(1, 3))) for _ in range(count))


def save_tokenizer(folder, seed=0):
    """Train a byte-level tokenizer on random words, and save it with a chat template."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=IMAGE,
        special_tokens=["<|start|>", "<|end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([words(500, seed)], trainer)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<|start|>", eos_token="<|end|>")
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)


def make(folder, family="llama", dtype=torch.float32, **settings):
    """Save a tiny random model of a family with its tokenizer, and return the folder."""
    build(family, **settings).to(dtype).save_pretrained(folder)
    save_tokenizer(folder)
    return folder


def build(family, seed=0, bias=(-0.1, 0.14), **settings):
    """Return a tiny random model of a family. The settings override those of its language model."""
    return randomized(configured(family, **settings), seed, bias)


def configured(family, **settings):
    """Return the Transformers config of a tiny model of a family."""
    language, tower, outer = TOWERS.get(family, (family, None, {}))
    text = copy.deepcopy(COMMON | SETTINGS.get(language, _DENSE) | settings)
    if tower:
        tower = tower | ({"out_hidden_size": text["hidden_size"]} if "depth" in tower else {})
        return AutoConfig.for_model(family, text_config=text | {"model_type": language}, vision_config=tower, **outer)
    return AutoConfig.for_model(family, **text)


def randomized(config, seed=0, bias=(-0.1, 0.14)):
    """Return a random model, with large weights and uneven norms so that every tensor moves the logits.

    The routers' selection biases are drawn from the range `bias`.
    """
    torch.manual_seed(seed)
    is_multimodal = hasattr(config, "vision_config")
    model = (AutoModelForImageTextToText if is_multimodal else AutoModelForCausalLM).from_config(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "norm" in name:
                parameter.add_(torch.rand_like(parameter) - 0.5)
            elif parameter.dim() == 1:
                parameter.normal_(0, 0.3)
            else:
                inputs = parameter[0].numel() if parameter.dim() > 3 else parameter.shape[-1]
                parameter.normal_(0, inputs**-0.5 * (1.5 if "experts" in name else 1.0))
        for name, value in model.state_dict().items():
            if name.endswith(("e_score_correction_bias", "expert_bias")):
                value.uniform_(*bias)
    return model


def tensors(folder):
    """Return every tensor of a folder's safetensors files, by name."""
    return {name: value.clone() for file in folder.glob("*.safetensors") for name, value in load_file(file).items()}


def config(folder):
    return json.loads((folder / "config.json").read_text())


def edited(source, folder, change=None, **settings):
    """Copy a checkpoint, with `change` applied to its dictionary of tensors and the settings to its config."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    stored = tensors(source)
    if change:
        change(stored)
    save_file({name: value.contiguous() for name, value in stored.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config(source) | settings))
    return folder


def whole(folder):
    """Load a folder in Transformers, in float32."""
    loader = AutoModelForImageTextToText if "vision_config" in config(folder) else AutoModelForCausalLM
    return loader.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")


def distance(found, expected):
    """Return the relative error |found − expected| / |expected|, in the Frobenius norm."""
    return float((found - expected).norm() / expected.norm())


def qwen_image():
    """Return token ids with an image of 4 x 4 patches among them, and the image as Qwen's processor gives it."""
    ids = torch.cat([IDS[:1, :3], torch.tensor([[IMAGE_START, *[IMAGE] * 4, IMAGE_END]]), IDS[1:]], 1)
    pixels = torch.randn(16, 3 * 2 * 4 * 4, generator=torch.Generator().manual_seed(3))
    kinds = (ids == IMAGE).int()
    return ids, {"pixel_values": pixels, "image_grid_thw": torch.tensor([[1, 4, 4]]), "mm_token_type_ids": kinds}


def with_processor(idefics3, folder):
    """Copy a tiny Idefics 3 and give it a processor for pictures."""
    from transformers import AutoTokenizer, Idefics3ImageProcessor, Idefics3Processor

    source = edited(idefics3, folder, image_token_id=IMAGE + 1)
    tokenizer = AutoTokenizer.from_pretrained(source)
    pictures = Idefics3ImageProcessor(size={"longest_edge": 16}, max_image_size={"longest_edge": 16})
    part = "{{ '<image>' if p.type == 'image' else p.text }}"
    template = "{% for m in messages %}{% for p in m.content %}" + part + "{% endfor %}{% endfor %}"
    Idefics3Processor(pictures, tokenizer, image_seq_len=4, chat_template=template).save_pretrained(source)
    return source


def save_qwen_processor(folder):
    """Save the settings of Qwen's image processor, which loaders of vision-language models need."""
    sizes = {"patch_size": 4, "merge_size": 2, "temporal_patch_size": 2, "min_pixels": 256, "max_pixels": 1024}
    classes = {"image_processor_type": "Qwen2VLImageProcessor", "processor_class": "Qwen3VLProcessor"}
    (folder / "preprocessor_config.json").write_text(json.dumps(sizes | classes))
