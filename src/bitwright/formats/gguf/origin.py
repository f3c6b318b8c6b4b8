"""Read a source GGUF's name, licence and base models, and find its mmproj file.

People keep many models in one folder. So a card, a licence or an mmproj file there may belong to another model.
"""

import re
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from bitwright.formats.gguf.container import SUFFIX, Field, GgufModel, GgufTensor, model_files, read_gguf
from bitwright.formats.gguf.convert.layout import Layout
from bitwright.formats.gguf.drafter import stem_of
from bitwright.formats.gguf.preset_names import PRESETS
from bitwright.store.locate import HUB_HOST, HUB_ID

#: The types in which a GGUF counts as an original. Q8_0 loses so little that publishers start from it.
ORIGINAL_TYPES = ("F32", "F16", "BF16", "F64", "I8", "I16", "I32", "I64", "Q8_0")
#: Each key of a model card, and its name under `general`.
LICENCE_KEYS = {"license": "license", "license_name": "license.name", "license_link": "license.link"}
#: Each key of generation_config.json, and its name under `general.sampling`.
SAMPLING_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}

_PROJECTOR = "mmproj"
#: This matches the part of a file's name that gives its type, and not its model.
_TYPE_TAG = re.compile(rf"(^|[-_.])(UD-|i1-)?({'|'.join(PRESETS)}|FP16|FP32|Q\d_K(_\w+)?)(?=$|[-.])", re.IGNORECASE)
_NO_NAMES = ("", "model", "ggml-model")
#: These are tried on a server that lists no files.
_USUAL_PROJECTORS = ("mmproj.gguf", "mmproj-BF16.gguf", "mmproj-F16.gguf", "mmproj-model-f16.gguf")


class Origin(NamedTuple):
    """The header of a source GGUF, with the layout that its tensors follow. It reads no file."""

    fields: dict[str, Field]
    tensors: dict[str, GgufTensor]
    layout: Layout


def model_name(file: str) -> str:
    """Return the model that a file is named after, as Qwen3-8B for Qwen3-8B-BF16.gguf, or nothing for model.gguf."""
    stem = _TYPE_TAG.sub("", stem_of(PurePosixPath(file).name))
    name = re.sub(rf"[-_.]?{_PROJECTOR}", "", stem).strip("-_.")
    return "" if name.lower() in _NO_NAMES else name


def has_folder_to_itself(model: GgufModel) -> bool:
    """Return whether all the GGUF models in a file's folder are sizes of the same one. A repository's always are."""
    if model.store.revision:
        return True
    return len({model_name(file).lower() for file in model_files(model.store.listing() or ())}) <= 1


def find_projector(model: GgufModel) -> GgufModel | None:
    """Return the mmproj file that belongs to a model. Among several, one of 16 bits is preferred."""
    width = model.get(".embedding_length")
    fitting = []
    for file in _projector_files(model):
        projector = read_gguf(model.store, file)
        widths = [field.value for key, field in projector.fields.items() if key.endswith(".projection_dim")]
        if not widths or width in widths or not any(widths):
            fitting.append(projector)

    def rank(projector: GgufModel) -> tuple[bool, int]:
        kinds = {tensor.kind for tensor in projector.tensors.values()}
        return not kinds <= {"F32", "F16", "BF16"}, projector.nbytes

    return min(fitting, key=rank, default=None)


def _projector_files(model: GgufModel) -> Iterator[str]:
    """Yield the mmproj files that have the model's name, and those without a name if the folder is the model's."""
    first = min(model.parts)
    listing = model.store.listing()
    if listing is None:
        listing = list(filter(model.store.exists, (f"{_PROJECTOR}-{first}", *_USUAL_PROJECTORS)))
    ours = model_name(first).lower()
    for file in listing:
        if _PROJECTOR in file and file.endswith(SUFFIX):
            name = model_name(file).lower()
            if (name and name == ours) or ((not name or not ours) and has_folder_to_itself(model)):
                yield file


def stated_sampling(model: GgufModel) -> dict[str, Any]:
    """Return the sampling that a file recommends, under the keys of generation_config.json."""
    stated = {key: model.get(f"general.sampling.{name}") for key, name in SAMPLING_KEYS.items()}
    sampling = {key: round(value, 6) for key, value in stated.items() if isinstance(value, int | float)}
    return sampling and {"do_sample": True, **sampling}


def front_matter(model: GgufModel, *, is_ours: bool) -> dict[str, Any]:
    """Return a file's licence and base models, under the keys of a model card.

    llama.cpp's converter names the models that a checkpoint was tuned from, and Bitwright the checkpoint itself.
    """
    front = {key: value for key, name in LICENCE_KEYS.items() if (value := model.get(f"general.{name}"))}
    links = [
        field.value for key, field in model.fields.items() if re.fullmatch(r"general\.base_model\.\d+\.repo_url", key)
    ]
    ids = [HUB_HOST.sub("", str(link)) for link in links if HUB_HOST.match(str(link))]
    if bases := [name for name in ids if HUB_ID.fullmatch(name)]:
        front["base_model"] = bases
        if is_ours and not model.get("general.finetune"):
            front["base_model_relation"] = "quantized"
    return front
