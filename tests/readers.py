"""Tiny embedders, rerankers and classifiers, saved by their own libraries."""

import json
import string

import torch
import vocabularies
from safetensors.torch import load_file, save_file
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoModelForSequenceClassification,
    PreTrainedTokenizerFast,
)

TEXTS = ["The ferry was late.", "how do glaciers move", "A café opened in 1911, and closed again after the war.", "Tea"]
#: In the tiny WordPiece vocabulary it has six tokens, for which a GGUF's token types are exact.
QUERY = "ice age"
LABELS = {0: "bad", 1: "fair", 2: "good"}

_COMMON = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
_COMMON |= {"vocab_size": 400, "max_position_embeddings": 512, "pad_token_id": 1}
_DECODER = {"num_key_value_heads": 1, "head_dim": 32, "bos_token_id": 0, "eos_token_id": 2}
_ENDS = {"bos_token_id": 0, "cls_token_id": 0, "eos_token_id": 2, "sep_token_id": 2}
_SETTINGS = {
    "bert": {},
    "mpnet": {},
    "deberta-v2": {
        "relative_attention": True,
        "share_att_key": False,
        "pos_att_type": ["c2p", "p2c"],
        "pooler_hidden_size": 64,
    },
    "distilbert": {"hidden_dim": 128},
    "xlm-roberta": {"type_vocab_size": 1},
    "roberta": {"type_vocab_size": 1},
    "modernbert": _ENDS | {"num_hidden_layers": 3, "local_attention": 8, "classifier_pooling": "mean"},
    "qwen3": _DECODER | {"tie_word_embeddings": True},
    "llama": _DECODER,
    "gemma3_text": _DECODER
    | {"use_bidirectional_attention": True, "query_pre_attn_scalar": 32, "sliding_window": 16, "num_hidden_layers": 6},
}
_SPECIALS = ["<s>", "<pad>", "</s>", "[UNK]"]
_LETTERS = list(string.ascii_lowercase + string.digits + string.punctuation)
_SYLLABLES = ["the", "and", "in", "er", "was", "on"]


def _tokenizer(kind):
    """Return a tokenizer of a kind: WordPiece, Unigram, or byte-level with both ends, with a closing token or bare."""
    if kind == "wordpiece":
        pieces = _SPECIALS + _LETTERS + _SYLLABLES + [f"##{piece}" for piece in _LETTERS[:36] + _SYLLABLES]
        made = Tokenizer(models.WordPiece({piece: index for index, piece in enumerate(pieces)}, unk_token="[UNK]"))
        made.normalizer = normalizers.BertNormalizer(lowercase=True)
        made.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    elif kind == "unigram":
        pieces = ["▁", "é", *_LETTERS, *string.ascii_uppercase, *_SYLLABLES, *(f"▁{piece}" for piece in _SYLLABLES)]
        scored = [(piece, 0.0) for piece in _SPECIALS] + [(piece, -3 - i / 50) for i, piece in enumerate(pieces)]
        made = Tokenizer(models.Unigram(scored, 3))
        made.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    else:
        made = vocabularies.byte_level("gpt-2" if kind == "bytes" else "qwen2")
        made.add_tokens(["yes", "no"] if kind == "bare" else [])
    made.add_special_tokens(_SPECIALS + ["<|im_start|>", "<|im_end|>"] * (kind == "bare"))
    ends = [(token, made.token_to_id(token)) for token in ("<s>", "</s>")]
    if kind != "bare":
        pair = {"wordpiece": "<s> $A </s> $B:1 </s>:1", "unigram": "<s> $A </s> </s> $B </s>"}
        single = "$A </s>" if kind == "closed" else "<s> $A </s>"
        made.post_processor = processors.TemplateProcessing(single, pair.get(kind, "<s> $A </s> $B </s>"), ends)
    names = ["input_ids", "attention_mask", *["token_type_ids"] * (kind == "wordpiece")]
    return PreTrainedTokenizerFast(
        tokenizer_object=made,
        pad_token="<pad>",
        sep_token="</s>",
        unk_token="[UNK]",
        model_input_names=names,
        model_max_length=500,
    )


def save_model(folder, builder, model_type, vocabulary, **settings):
    """Save a random model in which every tensor matters, with its tokenizer."""
    tokenizer = _tokenizer(vocabulary)
    torch.manual_seed(0)
    padding = {"pad_token_id": tokenizer.pad_token_id} if model_type in ("qwen3", "llama") else {}
    model = builder.from_config(
        AutoConfig.for_model(model_type, **_COMMON | _SETTINGS[model_type] | padding | settings)
    )
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "norm" in name.lower():
                parameter.add_(0.4 * torch.rand_like(parameter) - 0.2)
            else:
                parameter.normal_(0, 0.05 if parameter.dim() == 1 else parameter.shape[-1] ** -0.5)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def embedder(folder, model_type, vocabulary, pooling, dense=(), prompts=None, include_prompt=True, **settings):
    """Save an embedder with Sentence Transformers. `dense` has the arguments of each dense layer."""
    backbone = save_model(folder.with_name(f"{folder.name}-backbone"), AutoModel, model_type, vocabulary, **settings)
    stages = [modules.Transformer(str(backbone)), modules.Pooling(64, pooling, include_prompt)]
    stages += [modules.Dense(**layer) for layer in dense]
    SentenceTransformer(modules=[*stages, modules.Normalize()], prompts=prompts, device="cpu").save(
        str(folder), create_model_card=False
    )
    return folder


def old_embedder(folder, builder, model_type, vocabulary, pooling, rename=str, **settings):
    """Save an embedder as older ones are: in bfloat16, of the class that it was trained as, with the old switches."""
    save_model(folder, builder, model_type, vocabulary, **settings)
    stored = load_file(folder / "model.safetensors")
    save_file(
        {rename(name): tensor.bfloat16() for name, tensor in stored.items()},
        folder / "model.safetensors",
        {"format": "pt"},
    )
    stages = enumerate([("Transformer", ""), ("Pooling", "1_Pooling"), ("Normalize", "2_Normalize")])
    listed = [
        {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for n, (kind, path) in stages
    ]
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(
        json.dumps({"word_embedding_dimension": 64, f"pooling_mode_{pooling}": True})
    )
    return folder


def scorer(folder, model_type, vocabulary, **settings):
    """Save a model with a scoring head. With one label it is a reranker."""
    save_model(folder, AutoModelForSequenceClassification, model_type, vocabulary, **settings)
    if settings.get("num_labels") == 1:
        (folder / "config_sentence_transformers.json").write_text(json.dumps({"model_type": "CrossEncoder"}))
    return folder


def answering_reranker(folder, **settings):
    """Save a language model that only its card shows to be a reranker, as Qwen's first were."""
    save_model(folder, AutoModelForCausalLM, "qwen3", "bare", **settings)
    (folder / "README.md").write_text("# Qwen3-Reranker-tiny\n")
    return folder


_PLAIN = {"bias": False, "activation_function": torch.nn.Identity()}
_GEMMA_DENSE = [{"in_features": 64, "out_features": 96, **_PLAIN}, {"in_features": 96, "out_features": 64, **_PLAIN}]
PROMPTS = {"query": "Query: ", "document": "Text: "}

#: By name: the function that saves a model, its arguments, and its settings.
MODELS = {
    "bert": (embedder, ("bert", "wordpiece", "mean"), {}),
    "bert with unigrams": (embedder, ("bert", "unigram", "mean"), {}),
    "xlm-roberta": (embedder, ("xlm-roberta", "unigram", "cls"), {}),
    "roberta": (embedder, ("roberta", "bytes", "mean"), {}),
    "distilbert": (embedder, ("distilbert", "wordpiece", "mean"), {}),
    "modernbert": (embedder, ("modernbert", "bytes", "cls"), {}),
    "qwen3": (embedder, ("qwen3", "closed", "lasttoken"), {"prompts": PROMPTS}),
    "llama": (embedder, ("llama", "closed", "lasttoken"), {}),
    "gemma": (embedder, ("gemma3_text", "bytes", "mean", _GEMMA_DENSE), {"prompts": PROMPTS}),
    "masked bert": (old_embedder, (AutoModelForMaskedLM, "bert", "wordpiece", "cls_token"), {}),
    "causal qwen3": (
        old_embedder,
        (AutoModelForCausalLM, "qwen3", "closed", "lasttoken"),
        {"tie_word_embeddings": False},
    ),
    "qwen3 without prefixes": (
        old_embedder,
        (AutoModelForCausalLM, "qwen3", "closed", "lasttoken", lambda name: name.removeprefix("model.")),
        {},
    ),
    "bert with tanh": (embedder, ("bert", "wordpiece", "cls", [{"in_features": 64, "out_features": 32}]), {}),
    "mpnet": (
        embedder,
        ("mpnet", "wordpiece", ("max", "weightedmean", "mean_sqrt_len_tokens")),
        {"prompts": PROMPTS, "include_prompt": False},
    ),
    "bert reranker": (scorer, ("bert", "wordpiece"), {"num_labels": 1}),
    "xlm-roberta reranker": (scorer, ("xlm-roberta", "unigram"), {"num_labels": 1}),
    "modernbert reranker": (scorer, ("modernbert", "bytes"), {"num_labels": 1}),
    "qwen3 reranker": (answering_reranker, (), {}),
    "untied qwen3 reranker": (answering_reranker, (), {"tie_word_embeddings": False}),
    "qwen3 reranker with a head": (scorer, ("qwen3", "bare"), {"num_labels": 1}),
    "bert classifier": (scorer, ("bert", "wordpiece"), {"id2label": LABELS}),
    "distilbert classifier": (scorer, ("distilbert", "wordpiece"), {"id2label": LABELS}),
    "deberta classifier": (scorer, ("deberta-v2", "unigram"), {"id2label": {0: "entailment", 1: "contradiction"}}),
    "deberta reranker": (scorer, ("deberta-v2", "unigram"), {"num_labels": 1, "share_att_key": True}),
    "llama classifier": (
        scorer,
        ("llama", "closed"),
        {"id2label": LABELS, "problem_type": "multi_label_classification"},
    ),
}


def make(folder, name):
    save, arguments, settings = MODELS[name]
    return save(folder, *arguments, **settings)


def vectors(folder, texts=TEXTS, prompt_name=None):
    """Return an embedder's unit vectors in Sentence Transformers, which pads the texts to one length."""
    model = SentenceTransformer(str(folder), device="cpu")
    return model.encode(texts, prompt_name=prompt_name, convert_to_tensor=True, normalize_embeddings=True)


def scores(folder, query=QUERY, texts=TEXTS):
    """Return a cross-encoder's logits in Sentence Transformers."""
    model = CrossEncoder(str(folder), device="cpu")
    return model.predict([(query, text) for text in texts], activation_fn=torch.nn.Identity(), convert_to_tensor=True)
