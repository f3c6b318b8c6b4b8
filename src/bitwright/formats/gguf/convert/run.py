"""Run llama.cpp's converter on symbolic tensors, for the metadata that it writes and the way it makes each tensor."""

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

_PACKAGES = {"gguf": "gguf-py/gguf", "conversion": "conversion"}
_VOCABULARY = "tokenizer."
_DROPPED = ("rotary_pct", "rotary_emb_base")
_ARRAY = 9
_lock = threading.Lock()


class ConverterError(Exception):
    """The converter fails on a model."""


class FinalError(ConverterError):
    """It would do so however the tensors were named."""


class Made(NamedTuple):
    node: Node
    #: The ggml type that the converter gives it. That of the request means that it is free to be quantized.
    kind: str


@dataclass(frozen=True)
class ConverterRun:
    architecture: str
    fields: dict[str, Field]
    tensors: dict[str, Made]


@dataclass(frozen=True)
class ConverterRequest:
    #: Classes of Transformers to convert the model as, unless the converter knows the one that its config names.
    classes: Sequence[str] = ()
    towers: bool = False
    mtp: bool = False
    vocabulary: bool = False
    #: Join the matrices that read one input, wherever the converter can. Only the newest runtimes load all of those.
    merges: bool = False
    #: Those of its options that join more.
    fusions: Sequence[str] = ()
    kind: str = "BF16"


def convert(checkout: Path, folder: Path, tensors: Mapping[str, Tensor], request: ConverterRequest) -> ConverterRun:
    """`folder` has the model's config and side files. The fields lack a vocabulary where the converter fails on it."""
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
    """A fresh copy of the converter with its own gguf package, since its tables keep what an earlier model did to them.

    While it is there, nothing can be unpickled, and Transformers cannot import a checkpoint's code.
    """

    def evict() -> dict[str, Any]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in _PACKAGES}

    with _lock, ExitStack() as stack:
        stack.callback(sys.modules.update, evict())
        stack.callback(evict)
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
    base, made = conversion.base, dict[str, Made]()

    def index(model: Any, *_: Any, **__: Any) -> dict[str, Callable[[], Tensor]]:
        return dict(filter(None, (model.filter_tensors((name, own.clone)) for name, own in tensors.items())))

    def add(_: Any, name: str, data: Any, raw_shape: Any = None, raw_dtype: Any = None, **__: Any) -> None:
        if name in made or raw_shape is not None:
            raise ConverterError(f"it writes {name} twice, or in a layout of its own")
        values = torch.cat([chunk() for chunk in data._chunks]) if hasattr(data, "_chunks") else data
        values = torch.tensor(values) if isinstance(values, np.ndarray) else values
        kind = "F32" if values.is_floating_point() else f"I{8 * values.element_size()}"
        made[name] = Made(node_of(values), kind if raw_dtype is None else raw_dtype.name)

    def settings(*arguments: Any, load: Any = base.ModelBase.load_hparams, **named: Any) -> dict[str, Any]:
        """It reads them through Transformers, whose newer releases drop keys that it needs."""
        stated: dict[str, Any] = json.loads((folder / CONFIG).read_bytes())
        loaded: dict[str, Any] = load(*arguments, **named)
        return {key: value for key, value in stated.items() if key in _DROPPED} | loaded

    base.ModelBase.load_hparams = staticmethod(settings)
    base.ModelBase.index_tensors, gguf.GGUFWriter.add_tensor = index, add
    base.ModelBase.load_hparams_guess = lambda _: None
    gguf.quants.quantize = lambda data, _: data
    kind = _model_class(conversion, folder, request)
    if getattr(kind, "supports_mtp_export", False):
        kind.no_mtp = not request.mtp
    elif request.mtp:
        raise FinalError("llama.cpp does not run its multi-token-prediction blocks")
    if not request.merges:
        kind._SHARED_INPUT_MERGES = ()
    kind._write_mxfp4_expert_tensor = _add_float_experts
    file_type = gguf.LlamaFileType["ALL_F32" if request.kind == "F32" else f"MOSTLY_{request.kind}"]
    model = kind(folder, file_type, folder / "unwritten", **dict.fromkeys(request.fusions, True))
    model = getattr(model, "impl", model)
    model.prepare_tensors()
    set_vocabulary, model.set_vocab = getattr(model, "set_vocab", None), lambda: None
    model.prepare_metadata(vocab_only=False)
    fields = _fields(gguf, model.gguf_writer)
    if request.vocabulary and set_vocabulary:
        try:
            set_vocabulary()
            fields = _fields(gguf, model.gguf_writer)
        except Exception:  # noqa: BLE001, RUF100 - whatever the reason, Bitwright's own writer is tried next
            fields = {key: field for key, field in fields.items() if not key.startswith(_VOCABULARY)}
    return ConverterRun(model.gguf_writer.arch, fields, made)


def _model_class(conversion: Any, folder: Path, request: ConverterRequest) -> Any:
    base = conversion.base
    known = conversion.MMPROJ_MODEL_MAP if request.towers else conversion.TEXT_MODEL_MAP
    place = base.ModelType.MMPROJ if request.towers else base.ModelType.TEXT
    names = [base.get_model_architecture(base.ModelBase.load_hparams(folder, False), place), *request.classes]
    if not (name := next((name for name in names if name in known), None)):
        raise FinalError(f"it does not know {names[0]}")
    return conversion.get_model_class(name, mmproj=request.towers)


def _add_float_experts(model: Any, layer: int, projection: str, key: Any) -> list[str]:
    """For DeepSeek-V4, whose experts the converter takes only as MXFP4."""
    names = [f"layers.{layer}.ffn.experts.{i}.{projection}.weight" for i in range(model.hparams["n_routed_experts"])]
    stack, free = torch.stack([model.model_tensors[name]() for name in names]), sys.modules["gguf"].GGMLQuantizationType
    model.gguf_writer.add_tensor(model.format_tensor_name(key, layer), stack, raw_dtype=free.BF16)
    return names


def _fields(gguf: Any, writer: Any) -> dict[str, Field]:
    """In plain values, which outlive this copy of the converter."""

    def plain(value: Any) -> Any:
        if isinstance(value, bytes | bytearray):
            return bytes(value).decode(errors="replace")
        return value.value if isinstance(value, Enum) else value

    def field(own: Any) -> Field:
        if own.type != _ARRAY:
            return Field(int(own.type), plain(own.value))
        if isinstance(own.value, bytes):
            return Field(_ARRAY, list(own.value), int(gguf.GGUFValueType.UINT8))
        item = gguf.GGUFValueType.get_type(own.value[0]) if getattr(own, "sub_type", None) is None else own.sub_type
        return Field(_ARRAY, [plain(value) for value in own.value], int(item))

    return {key: field(own) for key, own in writer.kv_data[0].items()}
