"""Run llama.cpp's converter on symbolic tensors, to learn its metadata and the way that it makes each tensor.

The converter runs in this process. A fresh copy is imported for each run, and patched to take its tensors from memory
and to record its output. It reads only the config and the side files, and writes nothing.
"""

import importlib.util
import io
import json
import logging
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from enum import Enum
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, NoReturn
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor

from bitwright.formats.gguf.container import Field
from bitwright.formats.gguf.convert.lazy import Node, node_of
from bitwright.model.graph.meta_model import first_line
from bitwright.store.layout import CONFIG

#: The converter's packages, each with its folder in a checkout.
_PACKAGES = {"gguf": "gguf-py/gguf", "conversion": "conversion"}
_VOCABULARY_PREFIX = "tokenizer."
#: The converter reads a config through Transformers, whose newer releases drop these keys that it needs.
_DROPPED_SETTINGS = ("rotary_pct", "rotary_emb_base")
#: GGUF's number for a value that is an array.
_ARRAY = 9
#: A run changes `sys.modules` and other global state, so only one may go on at a time.
_lock = threading.Lock()


class ConverterError(Exception):
    """The converter fails on a model."""


class FinalError(ConverterError):
    """The converter would fail however the tensors were named, so no other spelling is worth trying."""


class ConvertedTensor(NamedTuple):
    """The converter asked for a tensor with this expression to be written."""

    node: Node
    #: The ggml type that the converter gives it. The type of the request means that it may be quantized.
    kind: str


@dataclass(frozen=True)
class ConverterRun:
    """A run gives the metadata and the tensors that the converter would have written."""

    architecture: str
    fields: dict[str, Field]
    tensors: dict[str, ConvertedTensor]


@dataclass(frozen=True)
class ConverterRequest:
    """A request says what the converter is to convert, and with which of its options."""

    #: Classes of Transformers to convert the model as, unless the converter knows the one that its config names.
    classes: Sequence[str] = ()
    #: Convert the vision and audio towers in place of the language model.
    towers: bool = False
    #: Include the multi-token-prediction blocks.
    mtp: bool = False
    #: Include the vocabulary, which needs the tokenizer's files.
    vocabulary: bool = False
    #: Join the matrices that read one input, wherever the converter can. Only the newest runtimes load all of those.
    merges: bool = False
    #: The converter's options that join further matrices, such as `fuse_qkv`.
    fusions: Sequence[str] = ()
    #: The float type of the file that the converter is asked for.
    kind: str = "BF16"


def convert(checkout: Path, folder: Path, tensors: Mapping[str, Tensor], request: ConverterRequest) -> ConverterRun:
    """Run the converter in `checkout` on a model's tensors, with the config and the side files in `folder`.

    If only the vocabulary fails, the fields lack it. Any other failure is a `ConverterError`.
    """
    with imported(checkout) as (gguf, conversion), torch.no_grad():
        try:
            return _convert(gguf, conversion, folder, tensors, request)
        except ConverterError:
            raise
        except (Exception, SystemExit) as error:  # noqa: BLE001, RUF100 - it is another project's script
            reason = f"it looks for {error}" if isinstance(error, KeyError) else first_line(error)  # type: ignore[arg-type]
            raise ConverterError(reason.replace(f"{folder}/", "")) from error


@contextmanager
def imported(checkout: Path) -> Iterator[tuple[Any, Any]]:
    """Import a fresh copy of the converter, and yield its `gguf` and `conversion` packages.

    A copy serves one run, since its tables keep what a model did to them. While it is imported, nothing can be
    unpickled, Transformers cannot import a checkpoint's code, the Hub is offline, and all output is discarded.
    """

    with _lock, ExitStack() as stack:
        # Callbacks run in reverse: the converter's modules go, and then the installed gguf package comes back.
        installed = _evict_packages()
        stack.callback(sys.modules.update, installed)
        stack.callback(_evict_packages)
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable()
        for guard in (
            patch.object(sys, "path", list(sys.path)),
            patch("torch.load", partial(_refuse, "unpickle a file")),
            patch("transformers.dynamic_module_utils.get_cached_module_file", partial(_refuse, "run a model's code")),
            patch("transformers.dynamic_module_utils.TIME_OUT_REMOTE_CODE", 0),
            patch("huggingface_hub.constants.HF_HUB_OFFLINE", True),
            warnings.catch_warnings(action="ignore"),
            redirect_stdout(io.StringIO()),
            redirect_stderr(io.StringIO()),
        ):
            stack.enter_context(guard)
        try:
            gguf, conversion = (_import(name, checkout / folder) for name, folder in _PACKAGES.items())
        except (ImportError, SyntaxError, OSError) as error:
            raise ConverterError(f"the copy in {checkout} cannot be imported ({first_line(error)})") from error
        yield gguf, conversion


def _evict_packages() -> dict[str, Any]:
    """Remove the modules that have the names of the converter's from `sys.modules`, and return them."""
    names = [name for name in sys.modules.copy() if name.partition(".")[0] in _PACKAGES]
    return {name: sys.modules.pop(name) for name in names}


def _refuse(what: str, *_: Any, **__: Any) -> NoReturn:
    raise ConverterError(f"it would {what}")


def _import(name: str, folder: Path) -> Any:
    spec: Any = importlib.util.spec_from_file_location(name, folder / "__init__.py")
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


def _convert(
    gguf: Any, conversion: Any, folder: Path, tensors: Mapping[str, Tensor], request: ConverterRequest
) -> ConverterRun:
    _patch_input(conversion.base.ModelBase, folder, tensors)
    converted = _patch_output(gguf)
    model = _build_model(gguf, conversion, folder, request)
    model.prepare_tensors()
    fields = _prepare_metadata(gguf, model, with_vocabulary=request.vocabulary)
    return ConverterRun(model.gguf_writer.arch, fields, converted)


def _patch_input(model_base: Any, folder: Path, tensors: Mapping[str, Tensor]) -> None:
    """Make the converter take `tensors` in place of a checkpoint's files, and see all the settings that it needs."""
    original_load_hparams = model_base.load_hparams

    def load_hparams(*args: Any, **kwargs: Any) -> dict[str, Any]:
        stated: dict[str, Any] = json.loads((folder / CONFIG).read_bytes())
        loaded: dict[str, Any] = original_load_hparams(*args, **kwargs)
        return {key: value for key, value in stated.items() if key in _DROPPED_SETTINGS} | loaded

    def index_tensors(model: Any, *_: Any, **__: Any) -> dict[str, Callable[[], Tensor]]:
        # The converter's filter renames an entry, or returns None to skip it.
        entries = (model.filter_tensors((name, tensor.clone)) for name, tensor in tensors.items())
        return dict(filter(None, entries))

    model_base.load_hparams = staticmethod(load_hparams)
    model_base.load_hparams_guess = lambda _: None
    model_base.index_tensors = index_tensors


def _patch_output(gguf: Any) -> dict[str, ConvertedTensor]:
    """Stop the converter from quantizing and writing. Return a dictionary that fills as it adds tensors."""
    converted: dict[str, ConvertedTensor] = {}

    def add_tensor(_: Any, name: str, data: Any, raw_shape: Any = None, raw_dtype: Any = None, **__: Any) -> None:
        if name in converted or raw_shape is not None:
            raise ConverterError(f"it writes {name} twice, or in a layout of its own")
        if hasattr(data, "_chunks"):
            data = torch.cat([chunk() for chunk in data._chunks])
        if isinstance(data, np.ndarray):
            data = torch.tensor(data)
        if raw_dtype is not None:
            kind = raw_dtype.name
        elif data.is_floating_point():
            kind = "F32"
        else:
            kind = f"I{8 * data.element_size()}"
        converted[name] = ConvertedTensor(node_of(data), kind)

    gguf.GGUFWriter.add_tensor = add_tensor
    gguf.quants.quantize = lambda data, _: data
    return converted


def _build_model(gguf: Any, conversion: Any, folder: Path, request: ConverterRequest) -> Any:
    """Return the converter's object for the model, with the options of the request."""
    model_class = _model_class(conversion, folder, request)
    if getattr(model_class, "supports_mtp_export", False):
        model_class.no_mtp = not request.mtp
    elif request.mtp:
        raise FinalError("llama.cpp does not run its multi-token-prediction blocks")
    if not request.merges:
        model_class._SHARED_INPUT_MERGES = ()
    model_class._write_mxfp4_expert_tensor = _add_float_experts
    file_type = gguf.LlamaFileType["ALL_F32" if request.kind == "F32" else f"MOSTLY_{request.kind}"]
    model = model_class(folder, file_type, folder / "unwritten", **dict.fromkeys(request.fusions, True))
    # Mistral 3's class hands its work to another object.
    return getattr(model, "impl", model)


def _prepare_metadata(gguf: Any, model: Any, *, with_vocabulary: bool) -> dict[str, Field]:
    """Return the converter's metadata. The vocabulary is made last, so that a failure there loses nothing else."""
    set_vocab = getattr(model, "set_vocab", None)
    model.set_vocab = lambda: None
    model.prepare_metadata(vocab_only=False)
    fields = _fields(gguf, model.gguf_writer)
    if not with_vocabulary or not set_vocab:
        return fields
    try:
        set_vocab()
        return _fields(gguf, model.gguf_writer)
    except Exception:  # noqa: BLE001, RUF100 - whatever the reason, Bitwright's own writer is tried next
        return {key: field for key, field in fields.items() if not key.startswith(_VOCABULARY_PREFIX)}


def _model_class(conversion: Any, folder: Path, request: ConverterRequest) -> Any:
    """Return the converter's class for the architecture that the config names, or else for one of the request's."""
    base = conversion.base
    known = conversion.MMPROJ_MODEL_MAP if request.towers else conversion.TEXT_MODEL_MAP
    model_type = base.ModelType.MMPROJ if request.towers else base.ModelType.TEXT
    stated = base.get_model_architecture(base.ModelBase.load_hparams(folder, False), model_type)
    for name in (stated, *request.classes):
        if name in known:
            return conversion.get_model_class(name, mmproj=request.towers)
    raise FinalError(f"it does not know {stated}")


def _add_float_experts(model: Any, layer: int, projection: str, key: Any) -> list[str]:
    """Add a stack of DeepSeek-V4's experts in float, which the converter's own method takes only as MXFP4."""
    experts = range(model.hparams["n_routed_experts"])
    names = [f"layers.{layer}.ffn.experts.{expert}.{projection}.weight" for expert in experts]
    stack = torch.stack([model.model_tensors[name]() for name in names])
    bfloat16 = sys.modules["gguf"].GGMLQuantizationType.BF16
    model.gguf_writer.add_tensor(model.format_tensor_name(key, layer), stack, raw_dtype=bfloat16)
    return names


def _fields(gguf: Any, writer: Any) -> dict[str, Field]:
    """Return a writer's metadata as plain values, which outlive this copy of the converter."""
    return {key: _field(gguf, entry) for key, entry in writer.kv_data[0].items()}


def _field(gguf: Any, entry: Any) -> Field:
    if entry.type != _ARRAY:
        return Field(int(entry.type), _plain(entry.value))
    if isinstance(entry.value, bytes):
        return Field(_ARRAY, list(entry.value), int(gguf.GGUFValueType.UINT8))
    item_kind = getattr(entry, "sub_type", None)
    if item_kind is None:
        item_kind = gguf.GGUFValueType.get_type(entry.value[0])
    return Field(_ARRAY, [_plain(item) for item in entry.value], int(item_kind))


def _plain(value: Any) -> Any:
    if isinstance(value, bytes | bytearray):
        return bytes(value).decode(errors="replace")
    return value.value if isinstance(value, Enum) else value
