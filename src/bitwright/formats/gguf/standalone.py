"""A GGUF model without the checkpoint that it was made from."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gguf import GGUFWriter
from tokenizers import Regex, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast
from transformers.core_model_loading import revert_weight_conversion
from transformers.integrations.gguf import gguf_tokenizer_mapping as mapping

from bitwright.errors import BitwrightError
from bitwright.formats.gguf.checkout import find_checkout
from bitwright.formats.gguf.config import CONFIG_KEY, rebuilt_config
from bitwright.formats.gguf.container import GgufModel
from bitwright.formats.gguf.convert.builtin import ARCHITECTURES
from bitwright.formats.gguf.convert.lazy import Constant
from bitwright.formats.gguf.format import Gguf
from bitwright.formats.gguf.read import GgufTensors, decode, layout_in, with_head_of
from bitwright.formats.gguf.tokenizer.pretokenizers import IGNORE_MERGES, RULES
from bitwright.formats.gguf.tokenizer.special import STOP_KEYS, Vocabulary
from bitwright.formats.options import Options
from bitwright.model.graph.meta_model import MODEL_ERRORS, Config, build_meta_model, first_line
from bitwright.model.graph.roles import TOWERS
from bitwright.model.graph.trace import graph_of
from bitwright.model.weights.binding import take_inventory
from bitwright.model.weights.inventory import Inventory
from bitwright.store.header import TensorInfo
from bitwright.store.layout import CONFIG
from bitwright.store.side_files import GENERATION_CONFIG
from bitwright.store.tensors import DTYPE_NAMES
from bitwright.textfiles import parse_json_object, write_json

#: Tensors that are no parameters: scales of activations and caches, and those that the settings stand for.
_UNREAD = (".scale", "_scale", "rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")


class _GgufToRead(Gguf):
    """It describes a file that will run in Transformers, so llama.cpp's limits on positions do not matter."""

    def _check_positions(self, metadata: Mapping[str, Any]) -> None:
        pass


def read_alone(model: GgufModel, llama_cpp: str | None) -> GgufTensors:
    """Its settings are those that it keeps, those of a config.json beside it, or else rebuilt from its metadata."""
    kept, file = model.get(CONFIG_KEY), next(iter(model.parts))
    stated = kept.encode() if isinstance(kept, str) else model.store.read(str(Path(file).with_name(CONFIG)))
    try:
        inventory = _inventory(parse_json_object(stated, CONFIG) if stated else rebuilt_config(model))
    except (BitwrightError, *MODEL_ERRORS) as error:
        raise _unreadable(model, first_line(error)) from error
    inventory = with_head_of(model, inventory)
    if inventory.graph.model_type not in ARCHITECTURES:
        find_checkout(llama_cpp)
    layout = layout_in(model, inventory, llama_cpp)
    blocks = range(inventory.layers, model.get(".block_count") or 0)
    unread = [name for name in model.tensors if name not in layout.tensors and not name.endswith(_UNREAD)]
    if unread := [name for name in unread if not name.startswith(tuple(f"blk.{layer}." for layer in blocks))]:
        raise _unreadable(model, f"the settings leave no place for {unread[0]}")
    if not kept:
        _check_settings(model, _GgufToRead(inventory, Options(llama_cpp=llama_cpp)))
    tensors = GgufTensors(model, inventory, layout, None)
    if lacking := tensors.lacking():
        raise BitwrightError(
            f"{lacking[0]} cannot be recovered from {file}. Run the file in llama.cpp, or compare it with its source."
        )
    return tensors


def _unreadable(model: GgufModel, reason: str) -> BitwrightError:
    return BitwrightError(
        f"{next(iter(model.parts))} cannot be read on its own: {reason}. "
        f"Put the {CONFIG} of the model that it was made from beside it."
    )


def _inventory(config: Config) -> Inventory:
    """Of the language model, as Transformers would save it."""
    graph, model = graph_of(config), build_meta_model(config)
    values = {name: own.to("meta") for name, own in model.state_dict().items() if name not in graph.ties}
    saved = revert_weight_conversion(model, values)
    tensors = {name: TensorInfo(DTYPE_NAMES[own.dtype], tuple(own.shape)) for name, own in saved.items()}
    towers = {own for w in take_inventory(config, tensors).weights.values() if w.role in TOWERS for own in w.sources}
    return take_inventory(config, {name: info for name, info in tensors.items() if name not in towers})


def _check_settings(model: GgufModel, target: Gguf) -> None:
    """Converting them must give the file's metadata again, wherever both have a key."""
    writer = GGUFWriter(None, target.layout.architecture)
    target.description.add_settings(writer)
    for key, ours in writer.kv_data[0].items():
        if not key.endswith((".block_count", ".vocab_size")) and not _same(ours.value, model.get(key)):
            raise _unreadable(model, f"its {key} is {model.get(key)}, and the settings give {ours.value}")
    for name, stored in target.layout.tensors.items():
        computed = isinstance(stored.node, Constant) and name in model.tensors and stored.node.values.flatten().float()
        if computed is not False and not _same(computed.tolist(), decode(model, name).flatten().tolist()):
            raise _unreadable(model, f"the settings give another {name}")
    if "rope_freqs.weight" in model.tensors and "rope_freqs.weight" not in target.layout.tensors:
        raise _unreadable(model, "the settings give no rope_freqs.weight")


def _same(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, list) and isinstance(theirs, list):
        return len(ours) == len(theirs) and all(map(_same, ours, theirs))
    if isinstance(ours, int | float) and isinstance(theirs, int | float):
        return math.isclose(ours, theirs, rel_tol=1e-3)
    return theirs is None or bool(ours == theirs)


def write_tokenizer(model: GgufModel, folder: Path) -> None:
    """As the files that Transformers loads."""
    if not hasattr(mapping, "convert_gguf_tokenizer"):
        raise BitwrightError(
            f"This release of Transformers cannot read the vocabulary of {next(iter(model.parts))}. Upgrade it, or put "
            "the tokenizer files of the model that it was made from beside it."
        )
    vocabulary, names = Vocabulary(model.fields), mapping.GGUF_TOKENIZER_MAPPING["tokenizer"]
    stated = {name: model.get(f"tokenizer.{key}") for key, name in names.items()}
    try:
        backend, _ = mapping.convert_gguf_tokenizer(
            model.architecture, {k: own for k, own in stated.items() if own is not None}
        )
    except Exception as error:  # noqa: BLE001, RUF100 - the tokenizers library raises a bare Exception
        raise BitwrightError(
            f"The vocabulary of {next(iter(model.parts))} does not load: {first_line(error)}. "
            "Put the tokenizer files of the model that it was made from beside it."
        ) from error
    if vocabulary.kind == "gpt2" and vocabulary.rule in RULES:
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in RULES[vocabulary.rule]]
        backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(False, use_regex=False)])
        backend.model.ignore_merges = vocabulary.rule in IGNORE_MERGES
    if vocabulary.get("add_space_prefix") is False and isinstance(backend.pre_tokenizer, pre_tokenizers.Metaspace):
        backend.pre_tokenizer.prepend_scheme = "never"
    bos = vocabulary.id_of("bos") if vocabulary.adds_bos else None
    opening = [] if bos is None else [{"id": "bos", "ids": [bos], "tokens": [vocabulary.tokens[bos]]}]
    backend.post_processor = processors.TemplateProcessing("bos $A" if opening else "$A", special_tokens=opening)
    names = {"bos_token": "bos", "eos_token": "eos", "pad_token": "padding"}
    PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=vocabulary.template or None,
        **{name: vocabulary.token(kind) or None for name, kind in names.items()},
    ).save_pretrained(folder)
    stops = [*filter(None, map(vocabulary.token, STOP_KEYS)), *sorted(vocabulary.stops)]
    write_json(folder / GENERATION_CONFIG, {"eos_token_id": list(dict.fromkeys(map(vocabulary.tokens.index, stops)))})
