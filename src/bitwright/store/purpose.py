"""Find what a model is for, from its config, its tensors' names and its small files.

An embedding model, a reranker or a classifier often has the same blocks as a model that generates text. Taken for one,
it would go through every stage and come out without the pooling or the head that it needs. So it gets a `Readout`, and
a model that has none of these four purposes is refused.
"""

import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple

import yaml
from transformers import CONFIG_MAPPING
from transformers.models.auto import modeling_auto as auto

from bitwright.errors import BitwrightError, SourceChangedError, UnreachableError
from bitwright.store.adapter_files import ADAPTER_CONFIG
from bitwright.store.files import Store
from bitwright.store.known_files import LIBRARY_SETTINGS, MODULES
from bitwright.store.layout import CONFIG, Checkpoint, read_checkpoint_in
from bitwright.store.readout import (
    Readout,
    UnreadableError,
    labels_of,
    read_answering_reranker,
    read_embedder,
    read_scorer,
    with_readout,
)
from bitwright.textfiles import decode_text, parse_json

EMBEDDER = "an embedding model, which pools its hidden states"
RERANKER = "a reranker, which scores texts with a head and pooling of its own"
CLASSIFIER = "a sequence classifier, reward model or reranker, which ends in a scoring head"
ENCODER = "a BERT-like encoder, as embedding models and classifiers are"
_TOKEN_CLASSIFIER = "a token classifier, which ends in a labelling head"
_CHOOSER = "a multiple-choice model, which scores several texts together"
_REWARD_MODEL = "a reward model, which ends in a scoring head"
_ANSWER_EXTRACTOR = "an extractive question-answering model, which ends in a head that marks spans"
_BACKBONE = "a backbone without a language-model head, as embedding models are saved"
_ENCODER_DECODER = "an encoder-decoder model"
_SPEECH = "a speech or audio model"
_VISION = "a vision model"
_DIFFUSION = "a diffusion model"

#: The remedy for an adapter on a model that does not generate text.
MERGE_FIRST = "An adapter is merged only into a model that generates text. Merge it with PEFT, and name that folder"

#: Patterns for the class that a config names under `architectures`.
_CLASSES = {
    r"Diffusion|^LLaDA|^DreamModel": _DIFFUSION,
    r"RewardModel|For\w*Reward|ForScore": _REWARD_MODEL,
    r"ForSequenceClassification": CLASSIFIER,
    r"ForMultipleChoice": _CHOOSER,
    r"ForTokenClassification": _TOKEN_CLASSIFIER,
    r"ForQuestionAnswering": _ANSWER_EXTRACTOR,
    r"For(Re)?[Rr]anking": RERANKER,
    r"ForRetrieval|For\w*Embedding|EmbeddingModel|BidirectionalModel|^Col(Pali|Qwen|BERT)": EMBEDDER,
    r"ForMaskedLM": ENCODER,
    r"ForCTC|ForAudio|ForSpeech|ForTextToSpeech": _SPEECH,
    r"For\w*(ImageClassification|Detection|Segmentation)": _VISION,
}
#: Classes that only a checkpoint's own code has, or that give a vector for each token.
_OWN_CLASSES = r"For(Re)?[Rr]anking|ForRetrieval|For\w*Embedding|EmbeddingModel|BidirectionalModel|^Col(Pali|Qwen|BERT)"
#: The modules that stand where a language-model head would.
_HEADS = {
    "score": CLASSIFIER,
    "classifier": CLASSIFIER,
    "classification_head": CLASSIFIER,
    "qa_outputs": _ANSWER_EXTRACTOR,
    "reward_head": _REWARD_MODEL,
    "regression_layer": _REWARD_MODEL,
}
#: Reinforcement learning saves these beside a whole language model, whose head may be tied.
_VALUE_HEADS = ("v_head", "value_head")
_CARD_TASKS = {
    "text-ranking": RERANKER,
    "sentence-similarity": EMBEDDER,
    "feature-extraction": EMBEDDER,
    "text-retrieval": EMBEDDER,
    "visual-document-retrieval": EMBEDDER,
}
_PEFT_TASKS = {
    "SEQ_CLS": CLASSIFIER,
    "TOKEN_CLS": _TOKEN_CLASSIFIER,
    "QUESTION_ANS": _ANSWER_EXTRACTOR,
    "FEATURE_EXTRACTION": EMBEDDER,
}
_SPEECH_TYPES = (
    auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    auto.MODEL_FOR_CTC_MAPPING_NAMES,
    auto.MODEL_FOR_AUDIO_CLASSIFICATION_MAPPING_NAMES,
    auto.MODEL_FOR_TEXT_TO_WAVEFORM_MAPPING_NAMES,
    auto.MODEL_FOR_TEXT_TO_SPECTROGRAM_MAPPING_NAMES,
)
_VISION_TYPES = (auto.MODEL_FOR_IMAGE_MAPPING_NAMES, auto.MODEL_FOR_ZERO_SHOT_IMAGE_CLASSIFICATION_MAPPING_NAMES)
_LANGUAGE_HEAD = re.compile(r"(^|\.)(lm_head|embed_out)\.|^(head|output|output_layer)\.")
_CARD = re.compile(r"\s*(?:---[ \t]*\n(?P<front>.{0,100000}?)\n---)?(?P<body>.*)", re.DOTALL)
_TITLE = re.compile(r"^# +(\S+)", re.MULTILINE)
_QWEN_RETRIEVER = re.compile(r"qwen3(?:-vl)?-(?P<kind>reranker|embedding)", re.IGNORECASE)


class Purpose(NamedTuple):
    """A purpose says what a model is, if it does not generate text, and what shows that."""

    kind: str
    evidence: str

    def refusal(self, name: str, remedy: str | None = None) -> BitwrightError:
        """Return the error that refuses the model called `name`, with a `remedy` if another form of it would do."""
        remedy = remedy or (
            "Bitwright takes models that generate, embed, rerank or classify text, and its output would not do this "
            "model's job. Use your runtime's own converter for this one"
        )
        return BitwrightError(f"{name} is {self.kind}: {self.evidence}. {remedy}.")


def read_source_checkpoint(store: Store) -> Checkpoint:
    """Read a checkpoint's headers, with any readout in its config, or refuse a model of another purpose."""
    try:
        checkpoint = read_checkpoint_in(store)
    except (UnreachableError, SourceChangedError):
        raise
    except BitwrightError:
        # There is no use in repairing the files of a model that would then be refused.
        config = _read_json(store, CONFIG)
        find_readout(store.name, store, config if isinstance(config, dict) else {})
        raise
    readout = find_readout(store.name, store, checkpoint.config, checkpoint.tensors)
    return replace(checkpoint, config=with_readout(checkpoint.config, readout))


def find_readout(
    name: str, store: Store | None, config: dict[str, Any], tensors: Collection[str] = ()
) -> Readout | None:
    """Return the readout of an embedder, a reranker or a classifier, or None for a model that generates text.

    Any other model is refused, and so is one whose files do not say enough.
    """
    by_class = _from_classes(config)
    by_files = store and _from_library_files(store)
    by_type = _from_model_type(config)
    by_head = _from_heads(config, tensors)
    by_card = store and _from_card(store)
    signs = [purpose for purpose in (by_class, by_files, by_type, by_head, by_card) if purpose]
    if not signs:
        return None
    # A class or a type that is not taken rules the model out, whatever else is said of it.
    for purpose in (by_class, by_type, signs[0]):
        if purpose and purpose.kind not in (EMBEDDER, RERANKER, CLASSIFIER, ENCODER, _BACKBONE):
            raise purpose.refusal(name)
    try:
        return _read_readout(store, config, {purpose.kind for purpose in signs})
    except UnreadableError as error:
        raise signs[0].refusal(name, str(error)) from error


def _read_readout(store: Store | None, config: dict[str, Any], kinds: set[str]) -> Readout:
    """Return the readout of a model that has signs of being these `kinds`."""
    if _needs_own_code(config):
        raise UnreadableError(
            "Transformers lacks its class, and code from a checkpoint is never run. Use your runtime's own converter"
        )
    if "vision_config" in config or "audio_config" in config:
        raise UnreadableError("Such a model is taken only if it reads text alone. Use your runtime's own converter")
    if CLASSIFIER in kinds and not _pools(store):
        # An encoder with one score is a cross-encoder, and a decoder with one is usually a reward model.
        is_cross_encoder = ENCODER in kinds and len(labels_of(config)) == 1
        return read_scorer(store, config, is_reranker=RERANKER in kinds or is_cross_encoder)
    if not store:
        raise UnreadableError("It does not say how its outputs are read. Save it with Sentence Transformers")
    if RERANKER in kinds and not _pools(store) and any(name.endswith("ForCausalLM") for name in _classes(config)):
        return read_answering_reranker(store, config)
    named = _qwen_name(store, _task_and_title(store)[1])
    is_qwen_embedder = named and named["kind"].lower() == "embedding" and config.get("model_type") == "qwen3"
    return read_embedder(store, usual_pooling="lasttoken" if is_qwen_embedder else None)


def _needs_own_code(config: dict[str, Any]) -> bool:
    """Return whether a model's backbone or its head is of a class that Transformers lacks."""
    model_type = str(config.get("model_type"))
    own = config["auto_map"].get("AutoModel") if isinstance(config.get("auto_map"), dict) else None
    has_other_backbone = own and str(own).rpartition(".")[2] != auto.MODEL_MAPPING_NAMES.get(model_type)
    has_other_head = any(re.search(_OWN_CLASSES, name) for name in _classes(config))
    return model_type not in CONFIG_MAPPING or bool(has_other_backbone) or has_other_head


def _pools(store: Store | None) -> bool:
    purpose = store and _from_library_files(store)
    return bool(purpose and purpose.kind == EMBEDDER)


def require_generative_adapter(store: Store) -> None:
    """Refuse an adapter that turns a language model into a classifier, an embedding model or the like."""
    settings = _read_json(store, ADAPTER_CONFIG)
    task = str(settings.get("task_type")) if isinstance(settings, dict) else ""
    purpose = purpose_of_peft_task(task) or _from_library_files(store) or _from_card(store)
    if purpose:
        raise purpose.refusal(f"The model with the adapter {store.name}", MERGE_FIRST)


def purpose_of_peft_task(task: str) -> Purpose | None:
    """Return the purpose that an adapter's `task_type` shows, or None if it may generate text."""
    return Purpose(_PEFT_TASKS[task], f"its adapter's task_type is {task}") if task in _PEFT_TASKS else None


def purpose_of_class(model_class: type) -> Purpose | None:
    """Return the purpose of a loaded model from Sentence Transformers or Diffusers, or None for any other."""
    for ancestor in model_class.__mro__:
        library = ancestor.__module__.partition(".")[0]
        if library == "sentence_transformers":
            kind = RERANKER if ancestor.__name__ == "CrossEncoder" else EMBEDDER
            return Purpose(kind, "its class comes from Sentence Transformers")
        if library == "diffusers":
            return Purpose(_DIFFUSION, "its class comes from Diffusers")
    return None


def _from_classes(config: dict[str, Any]) -> Purpose | None:
    """Find a purpose in the class names under the config's `architectures`."""
    if "_diffusers_version" in config:
        return Purpose(_DIFFUSION, "its config is one of Diffusers")
    classes = _classes(config)
    if any(name.endswith("ForCausalLM") for name in classes):
        return None
    for name in classes:
        for pattern, kind in _CLASSES.items():
            if re.search(pattern, name):
                return Purpose(kind, f"its architecture is {name}")
    return None


def _classes(config: dict[str, Any]) -> list[str]:
    stated = config.get("architectures")
    return [name[:200] for name in (stated if isinstance(stated, list) else [stated]) if isinstance(name, str)]


def _from_library_files(store: Store) -> Purpose | None:
    """Find a purpose in the files that Sentence Transformers and Diffusers save beside a model."""
    stages = _read_json(store, MODULES)
    for stage in stages if isinstance(stages, list) else ():
        module = str(stage.get("type")).rpartition(".")[2] if isinstance(stage, dict) else ""
        if module == "LogitScore":
            return Purpose(RERANKER, "its modules.json, of Sentence Transformers, has a scoring stage")
        if module.endswith(("Pooling", "Dense", "Normalize", "StaticEmbedding")):
            return Purpose(EMBEDDER, f"its modules.json, of Sentence Transformers, has a {module[-40:]} stage")
    settings = _read_json(store, LIBRARY_SETTINGS)
    if isinstance(settings, dict) and settings.get("model_type") == "CrossEncoder":
        return Purpose(RERANKER, "its config_sentence_transformers.json calls it a CrossEncoder")
    if not store.exists(CONFIG):
        parts = _read_json(store, "model_index.json")
        if isinstance(parts, dict) and "_class_name" in parts:
            return Purpose(_DIFFUSION, "its model_index.json describes a pipeline of Diffusers")
    return None


def _from_model_type(config: dict[str, Any]) -> Purpose | None:
    """Find a purpose in Transformers' lists of the model types that serve each task."""
    model_type = str(config.get("model_type"))
    evidence = f"its type is {model_type!r}"
    is_decoder = config.get("is_decoder") is True
    if "diffusion" in model_type:
        return Purpose(_DIFFUSION, evidence)
    if not is_decoder and any(model_type in types for types in _SPEECH_TYPES):
        return Purpose(_SPEECH, evidence)
    if _setting(config, "is_encoder_decoder") is True:
        return Purpose(_ENCODER_DECODER, evidence)
    is_masked = model_type in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    if not is_decoder and (is_masked or model_type.endswith("bert")):
        return Purpose(ENCODER, evidence)
    if model_type in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        return _from_attention(config)
    if model_type not in auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        if "audio_config" in config:
            return Purpose(_SPEECH, evidence)
        if any(model_type in types for types in _VISION_TYPES):
            return Purpose(_VISION, evidence)
    return None


def _from_attention(config: dict[str, Any]) -> Purpose | None:
    """Recognize a decoder whose tokens attend to later ones, and which therefore cannot generate."""
    if config.get("use_bidirectional_attention") in (True, "all"):
        return Purpose(EMBEDDER, "its config sets use_bidirectional_attention")
    if config.get("is_causal") is False:
        return Purpose(EMBEDDER, "its config sets is_causal to false")
    return None


def _setting(config: dict[str, Any], key: str) -> Any:
    """Return a setting of a config, or else Transformers' default for its model type."""
    model_type = str(config.get("model_type"))
    default = getattr(CONFIG_MAPPING[model_type], key, None) if model_type in CONFIG_MAPPING else None
    return config.get(key, default)


def _from_heads(config: dict[str, Any], tensors: Collection[str]) -> Purpose | None:
    """Find a purpose in the stored head. Another head counts only where no language-model head is stored."""
    if not tensors or any(_LANGUAGE_HEAD.search(name) for name in tensors):
        return None
    parts = [part for part in (config, config.get("text_config")) if isinstance(part, dict)]
    is_tied = any(_setting(part, "tie_word_embeddings") for part in parts)
    heads = _HEADS if is_tied else _HEADS | dict.fromkeys(_VALUE_HEADS, _REWARD_MODEL)
    for name in tensors:
        if kind := heads.get(name.partition(".")[0]):
            return Purpose(kind, f"it stores {name}, and no language-model head")
    backbone = auto.MODEL_MAPPING_NAMES.get(str(config.get("model_type")))
    if not is_tied and _classes(config) == [backbone]:
        return Purpose(_BACKBONE, f"its architecture is {backbone}")
    return None


def _from_card(store: Store) -> Purpose | None:
    """Find a purpose in the model's card or name.

    Some rerankers are causal language models in all but their card and their name, by which llama.cpp knows them.
    """
    task, title = _task_and_title(store)
    if task in _CARD_TASKS:
        return Purpose(_CARD_TASKS[task], f"its README.md has the pipeline_tag {task}")
    if task in ("text-generation", "image-text-to-text"):
        return None
    if re.search("re-?ranker", title, re.IGNORECASE):
        return Purpose(RERANKER, "the title of its README.md calls it one")
    if named := _qwen_name(store, title):
        return Purpose(RERANKER if named["kind"].lower() == "reranker" else EMBEDDER, f"it is named {named[0]}")
    return None


def _qwen_name(store: Store, title: str) -> re.Match[str] | None:
    return _QWEN_RETRIEVER.search(f"{title} {store.name.rpartition('/')[2]}")


def _task_and_title(store: Store) -> tuple[str, str]:
    """Return a card's `pipeline_tag` and the first word of its title. An unreadable card has neither."""
    try:
        card = _CARD.match(decode_text(store.read("README.md") or b"", "README.md"))
        assert card
        front = yaml.load(card["front"] or "", yaml.BaseLoader)
    except (UnreachableError, SourceChangedError):
        raise
    except (BitwrightError, yaml.YAMLError, RecursionError):
        return "", ""
    task = front.get("pipeline_tag") if isinstance(front, dict) else None
    title = _TITLE.search(card["body"])
    return task if isinstance(task, str) else "", title[1] if title else ""


def _read_json(store: Store, file: str) -> Any:
    """Return the value in a JSON file, or None if it is absent or damaged, which says nothing about the model."""
    try:
        return parse_json(store.read(file) or b"", file) if store.exists(file) else None
    except (UnreachableError, SourceChangedError):
        raise
    except BitwrightError:
        return None
