"""A readout says how a model that does not generate text turns an example into one vector or a few scores.

Its settings lie in several small files, most of them Sentence Transformers'. They are gathered here, and carried in the
model's config under `KEY`, so that whatever has the config knows the model. No output's config has that key.
"""

from enum import StrEnum
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, NonNegativeInt, PositiveInt
from tokenizers import Tokenizer

from bitwright.errors import BitwrightError
from bitwright.store.files import Store, is_inside
from bitwright.store.known_files import LIBRARY_SETTINGS, MODULES, TRANSFORMER_SETTINGS
from bitwright.store.layout import CONFIG, SINGLE
from bitwright.textfiles import decode_text, parse_json, parse_json_object, validate

KEY = "bitwright_readout"

PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
Activation = Literal["Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid"]

#: Older releases have a switch for each mode. The vectors of several modes are joined in this order.
_SWITCHES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_PASSAGE_PROMPTS = ("document", "passage", "corpus")


class Task(StrEnum):
    """What a model is for, by the Hub's `pipeline_tag`."""

    GENERATION = "text-generation"
    EMBEDDING = "sentence-similarity"
    RANKING = "text-ranking"
    CLASSIFICATION = "text-classification"


class Dense(BaseModel):
    """A linear that follows an embedder's pooling. Its weights are in a folder of their own, and stay in float."""

    model_config = ConfigDict(frozen=True)

    folder: str
    in_features: PositiveInt
    out_features: PositiveInt
    bias: bool = True
    activation: Activation


class Readout(BaseModel):
    """The task of an embedder, a reranker or a classifier, and all that it needs beyond Transformers' model."""

    model_config = ConfigDict(frozen=True)

    task: Task
    #: How the last hidden states are pooled. It is empty where the model has a scoring head of its own.
    pooling: tuple[PoolingMode, ...] = ()
    pools_prompt: bool = True
    dense: tuple[Dense, ...] = ()
    #: A reranker that is a language model scores by the first token's logit, less that of any second one.
    answers: tuple[NonNegativeInt, ...] = ()
    #: Whether an example is two texts, such as a query and a passage.
    takes_pairs: bool = False
    #: What goes before a query, and before any other text.
    query_prompt: str = ""
    passage_prompt: str = ""
    lowercases: bool = False
    #: The most tokens that an example keeps.
    longest: PositiveInt | None = None


class UnreadableError(Exception):
    """The model's files do not give a readout that Bitwright can follow. The message says why, and what to do."""


def readout_of(config: dict[str, Any]) -> Readout | None:
    """Return the readout in a config, or None for a model that generates text."""
    return validate(Readout, config[KEY], CONFIG) if KEY in config else None


def with_readout(config: dict[str, Any], readout: Readout | None) -> dict[str, Any]:
    """Return a config with this readout, or with none."""
    others = {key: value for key, value in config.items() if key != KEY}
    return others | {KEY: readout.model_dump(mode="json")} if readout else others


def read_embedder(store: Store, *, usual_pooling: PoolingMode | None = None) -> Readout:
    """Return an embedder's readout. `usual_pooling` is its family's, for a folder that does not say."""
    stages = _stages(store)
    kinds = [kind for kind, _ in stages]
    if "Pooling" not in kinds and usual_pooling:
        return _readout(store, task=Task.EMBEDDING, pooling=[usual_pooling])
    if not stages:
        raise UnreadableError(
            f"It has no {MODULES}, which says how its vectors are pooled. Save it with Sentence Transformers"
        )
    dense = [_dense(store, folder) for kind, folder in stages if kind == "Dense"]
    expected = ["Pooling", *["Dense"] * len(dense)]
    if kinds not in (expected, [*expected, "Normalize"]):
        raise _other_stages(kinds, "Pooling, any Dense and Normalize")
    pooling = _settings(store, f"{stages[0][1]}/{CONFIG}", required=True)
    modes = pooling.get("pooling_mode") or [mode for switch, mode in _SWITCHES.items() if pooling.get(switch)] or "mean"
    return _readout(
        store,
        task=Task.EMBEDDING,
        pooling=[modes] if isinstance(modes, str) else modes,
        pools_prompt=pooling.get("include_prompt", True),
        dense=dense,
    )


def read_answering_reranker(store: Store, config: dict[str, Any]) -> Readout:
    """Return the readout of a language model that ranks by how likely it is to answer yes, and not no."""
    stages = _stages(store)
    if [kind for kind, _ in stages] not in ([], ["LogitScore"]):
        raise _other_stages([kind for kind, _ in stages], "LogitScore")
    if stages:
        scoring = _settings(store, f"{stages[0][1]}/{CONFIG}", required=True)
        answers = [scoring.get("true_token_id"), scoring.get("false_token_id")]
        answers = answers[:1] if answers[1] is None else answers
    else:
        answers = _yes_and_no(store)
    readout = _readout(store, task=Task.RANKING, pooling=["lasttoken"], answers=answers, takes_pairs=True)
    if isinstance(config.get("vocab_size"), int) and max(readout.answers) >= config["vocab_size"]:
        raise UnreadableError("Its answers are tokens that its head has no rows for. Restore the original files")
    return readout


def read_scorer(store: Store | None, config: dict[str, Any], *, is_reranker: bool) -> Readout:
    """Return the readout of a model with a head for sequence classification."""
    if store and (stages := _stages(store)):
        raise _other_stages([kind for kind, _ in stages], "nothing")
    # A model of natural language inference reads a premise and a hypothesis.
    takes_pairs = is_reranker or any("entail" in label.lower() for label in labels_of(config))
    task = Task.RANKING if is_reranker and len(labels_of(config)) == 1 else Task.CLASSIFICATION
    return _readout(store, task=task, takes_pairs=takes_pairs)


def labels_of(config: dict[str, Any]) -> list[str]:
    """Return a classifier's labels in order. Transformers makes up two where a config names none."""
    named = config.get("id2label")
    if isinstance(named, dict) and named:
        return [str(named.get(str(index), named.get(index))) for index in range(len(named))]
    count = config.get("num_labels")
    return [f"LABEL_{index}" for index in range(count if type(count) is int and 0 < count < 1 << 20 else 2)]


def _readout(store: Store | None, **fields: Any) -> Readout:
    """Return a readout with these fields, and with the prompts and the limits that the folder gives."""
    if store:
        library = _settings(store, LIBRARY_SETTINGS)
        prompts = library["prompts"] if isinstance(library.get("prompts"), dict) else {}
        default = prompts.get(str(library.get("default_prompt_name"))) or ""
        transformer = _settings(store, TRANSFORMER_SETTINGS)
        fields |= {
            "query_prompt": prompts.get("query") or default,
            "passage_prompt": next((prompts[name] or "" for name in _PASSAGE_PROMPTS if name in prompts), default),
            "lowercases": bool(transformer.get("do_lower_case")),
            "longest": transformer.get("max_seq_length"),
        }
    return validate(Readout, fields, "The pooling or the prompts of Sentence Transformers")


def _stages(store: Store) -> list[tuple[str, str]]:
    """Return the kind and the folder of each stage that follows Transformers' model."""
    listed = parse_json(store.read(MODULES) or b"", store.locate(MODULES)) if store.exists(MODULES) else []
    if not isinstance(listed, list) or not all(isinstance(stage, dict) for stage in listed):
        raise UnreadableError(f"Its {MODULES} is no list of stages. Restore the original file")
    stages = [(str(stage.get("type")).rpartition(".")[2][:40], str(stage.get("path") or "")) for stage in listed]
    if stages and stages[0] != ("Transformer", ""):
        raise UnreadableError(
            f"Its first stage, {stages[0][0]}, is not a model of Transformers in the folder itself. Use your runtime's "
            "own converter"
        )
    if any(folder and not is_inside(folder) for _, folder in stages):
        raise UnreadableError(f"Its {MODULES} names a folder outside the model's. Restore the original file")
    return stages[1:]


def _other_stages(kinds: list[str], known: str) -> UnreadableError:
    return UnreadableError(
        f"Its model is followed by {', '.join(kinds)}, where Bitwright takes {known}. Use your runtime's own converter"
    )


def _dense(store: Store, folder: str) -> Dense:
    file = f"{folder}/{CONFIG}"
    settings = _settings(store, file, required=True)
    if settings.get("use_residual") or settings.get("module_input_name", "sentence_embedding") != "sentence_embedding":
        raise UnreadableError(f"{folder} is no plain layer on the pooled vector. Use your runtime's own converter")
    if not store.read_range(f"{folder}/{SINGLE}", 0, 1):
        raise UnreadableError(
            f"{folder} has no {SINGLE}, and a pickle is never read. Save the model again with Sentence Transformers"
        )
    activation = str(settings.get("activation_function", "Tanh")).rpartition(".")[2]
    return validate(Dense, settings | {"folder": folder, "activation": activation}, store.locate(file))


def _yes_and_no(store: Store) -> list[int | None]:
    try:
        tokenizer = Tokenizer.from_str(decode_text(store.read("tokenizer.json") or b"", "tokenizer.json"))
    except BitwrightError:
        raise
    except Exception as error:  # The tokenizers library raises a bare Exception.
        raise UnreadableError("It has no tokenizer.json that loads. Copy that of the original model") from error
    answers: list[int | None] = [tokenizer.token_to_id(word) for word in ("yes", "no")]
    if None in answers:
        raise UnreadableError("It has no tokens for yes and no. Save it as a CrossEncoder of Sentence Transformers")
    return answers


def _settings(store: Store, file: str, *, required: bool = False) -> dict[str, Any]:
    data = store.read(file)
    if data is not None:
        return parse_json_object(data, store.locate(file))
    if required:
        raise UnreadableError(f"It lacks {file}, which its {MODULES} lists. Fetch the model again, with its subfolders")
    return {}
