"""Read a GGUF model without the checkpoint that it was made from, and rebuild its tokenizer for Transformers."""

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
from bitwright.formats.gguf.origin import stated_sampling
from bitwright.formats.gguf.read import GgufTensors, decode, layout_in, require_whole, with_head_of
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
    """This describes a file that will run in Transformers, so llama.cpp's limits on positions do not matter."""

    def _check_positions(self, metadata: Mapping[str, Any]) -> None:
        pass


def read_alone(model: GgufModel, llama_cpp: str | None) -> GgufTensors:
    """Open a file as the tensors of a Transformers model, or refuse it if any cannot be recovered.

    The config is the one that the file keeps, or a config.json beside it, or else one rebuilt from its metadata. The
    last two are checked against the metadata.
    """
    file = next(iter(require_whole(model).parts))
    kept = model.get(CONFIG_KEY)
    stated = kept.encode() if isinstance(kept, str) else model.store.read(str(Path(file).with_name(CONFIG)))
    try:
        config = parse_json_object(stated, CONFIG) if stated else rebuilt_config(model)
        inventory = _inventory(config)
    except (BitwrightError, *MODEL_ERRORS) as error:
        raise _unreadable(model, first_line(error)) from error
    inventory = with_head_of(model, inventory)
    if inventory.graph.model_type not in ARCHITECTURES:
        # `layout_in` would do without the converter, but with no source to fill the gaps its absence is an error.
        find_checkout(llama_cpp)
    layout = layout_in(model, inventory, llama_cpp)

    mtp_blocks = tuple(f"blk.{layer}." for layer in range(inventory.layers, model.get(".block_count") or 0))
    for name in model.tensors:
        if name not in layout.tensors and not name.endswith(_UNREAD) and not name.startswith(mtp_blocks):
            raise _unreadable(model, f"the settings leave no place for {name}")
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
    """Return the inventory of a config's language model, as Transformers would save it."""
    graph = graph_of(config)
    model = build_meta_model(config)
    untied = {name: tensor.to("meta") for name, tensor in model.state_dict().items() if name not in graph.ties}
    saved = revert_weight_conversion(model, untied)
    tensors = {name: TensorInfo(DTYPE_NAMES[tensor.dtype], tuple(tensor.shape)) for name, tensor in saved.items()}
    weights = take_inventory(config, tensors).weights.values()
    in_towers = {source for weight in weights if weight.role in TOWERS for source in weight.sources}
    return take_inventory(config, {name: info for name, info in tensors.items() if name not in in_towers})


def _check_settings(model: GgufModel, target: Gguf) -> None:
    """Refuse a config unless converting it gives the file's settings and constants again, where both have them."""
    writer = GGUFWriter(None, target.layout.architecture)
    target.description.add_settings(writer)
    for key, ours in writer.kv_data[0].items():
        if not key.endswith((".block_count", ".vocab_size")) and not _same(ours.value, model.get(key)):
            raise _unreadable(model, f"its {key} is {model.get(key)}, and the settings give {ours.value}")
    for name, stored in target.layout.tensors.items():
        if isinstance(stored.node, Constant) and name in model.tensors:
            expected = stored.node.values.flatten().float().tolist()
            if not _same(expected, decode(model, name).flatten().tolist()):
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
    """Write a model's vocabulary, chat template and stop tokens as the files that Transformers loads."""
    vocabulary = Vocabulary(model.fields)
    backend = _convert_tokenizer(model)
    _follow_llama_cpp(backend, vocabulary)
    PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=vocabulary.template or None,
        bos_token=vocabulary.token("bos") or None,
        eos_token=vocabulary.token("eos") or None,
        pad_token=vocabulary.token("padding") or None,
    ).save_pretrained(folder)
    stated_stops = filter(None, map(vocabulary.token, STOP_KEYS))
    stop_ids = [vocabulary.tokens.index(token) for token in (*stated_stops, *sorted(vocabulary.stops))]
    write_json(folder / GENERATION_CONFIG, {"eos_token_id": list(dict.fromkeys(stop_ids)), **stated_sampling(model)})


def _convert_tokenizer(model: GgufModel) -> Any:
    """Return the `tokenizers.Tokenizer` that Transformers makes of a file's vocabulary."""
    file = next(iter(model.parts))
    if not hasattr(mapping, "convert_gguf_tokenizer"):
        raise BitwrightError(
            f"This release of Transformers cannot read the vocabulary of {file}. Upgrade it, or put "
            "the tokenizer files of the model that it was made from beside it."
        )
    names = mapping.GGUF_TOKENIZER_MAPPING["tokenizer"]
    values = {name: model.get(f"tokenizer.{key}") for key, name in names.items()}
    stated = {name: value for name, value in values.items() if value is not None}
    try:
        backend, _ = mapping.convert_gguf_tokenizer(model.architecture, stated)
    except Exception as error:  # noqa: BLE001, RUF100 - the tokenizers library raises a bare Exception
        raise BitwrightError(
            f"The vocabulary of {file} does not load: {first_line(error)}. "
            "Put the tokenizer files of the model that it was made from beside it."
        ) from error
    return backend


def _follow_llama_cpp(backend: Any, vocabulary: Vocabulary) -> None:
    """Make a converted tokenizer split text, add a space and add BOS as llama.cpp does with this vocabulary."""
    if vocabulary.kind == "gpt2" and vocabulary.rule in RULES:
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in RULES[vocabulary.rule]]
        backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(False, use_regex=False)])
        backend.model.ignore_merges = vocabulary.rule in IGNORE_MERGES
    if vocabulary.get("add_space_prefix") is False and isinstance(backend.pre_tokenizer, pre_tokenizers.Metaspace):
        backend.pre_tokenizer.prepend_scheme = "never"
    bos = vocabulary.id_of("bos") if vocabulary.adds_bos else None
    if bos is None:
        backend.post_processor = processors.TemplateProcessing("$A", special_tokens=[])
    else:
        special = {"id": "bos", "ids": [bos], "tokens": [vocabulary.tokens[bos]]}
        backend.post_processor = processors.TemplateProcessing("bos $A", special_tokens=[special])
