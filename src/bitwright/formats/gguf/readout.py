"""How a GGUF holds an embedder's pooling, and a reranker's or a classifier's head.

llama.cpp's converter is shown only the backbone, since it drops BERT's pooler and knows a reranker only by its name.
The head's tensors and keys come from here. A readout that llama.cpp would compute otherwise is refused.
"""

import torch
from gguf import GGUFValue, GGUFValueType, GGUFWriter, PoolingType
from torch import Tensor

from bitwright.formats.gguf.container import GgufModel
from bitwright.formats.gguf.convert.layout import Layout, Stored
from bitwright.formats.gguf.convert.lazy import Constant, Join, Leaf, Node, View
from bitwright.model.graph.meta_model import resolve_config
from bitwright.model.weights.inventory import Inventory
from bitwright.model.weights.loader import Transform, Weights
from bitwright.model.weights.weight import Weight
from bitwright.store.dense import load_dense
from bitwright.store.files import Store
from bitwright.store.readout import Task, labels_of

#: The table of token types, of which llama.cpp reads only the first row.
TOKEN_TYPES = "token_types.weight"
#: The second text of a pair is taken to start here: after the opening token, a short query and the separator.
#: A query's last tokens do less harm with the second type than a passage's first ones do with the first.
SECOND_TEXT_START = 8
TYPES_NOTICE = (
    "llama.cpp gives every token of a pair the first text's token type, which would ruin this model's scores. So the "
    f"file adds the second type to the positions from {SECOND_TEXT_START} on. That is exact for a first text of "
    f"{SECOND_TEXT_START - 2} tokens, and the scores of others are further off. "
    "--to compressed-tensors keeps the types."
)

_POOLING = {"mean": PoolingType.MEAN, "cls": PoolingType.CLS, "lasttoken": PoolingType.LAST}
_ROBERTA_HEAD = {"classifier.dense": "cls", "classifier.out_proj": "cls.output"}
#: By model type: the modules of its scoring head, with their names in a GGUF.
_HEADS = {
    "bert": {"bert.pooler.dense": "cls", "classifier": "cls.output"},
    **dict.fromkeys(("roberta", "xlm-roberta", "camembert"), _ROBERTA_HEAD),
    "modernbert": {"head.dense": "cls", "head.norm": "cls.norm", "classifier": "cls.output"},
    "qwen3": {"score": "cls.output"},
}
#: The settings that llama.cpp has built in, wherever a model has them.
_BUILT_IN = {"bert": {"hidden_act": "gelu", "position_embedding_type": "absolute", "is_decoder": False}}
_BUILT_IN |= dict.fromkeys(("roberta", "xlm-roberta", "camembert"), _BUILT_IN["bert"])
_BUILT_IN |= {
    "distilbert": {"activation": "gelu"},
    "modernbert": dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias"), False),
}
_MODERNBERT_HEAD = {"classifier_pooling": "mean", "classifier_activation": "gelu", "classifier_bias": False}
_GLOBAL = "full_attention"
_DENSE_NAMES = ("dense_2", "dense_3")


def why_not_in_llama_cpp(inventory: Inventory) -> str | None:
    """Return what llama.cpp would compute otherwise in a model with a readout, if anything."""
    readout = inventory.readout
    assert readout
    model_type = inventory.graph.model_type
    config = resolve_config(inventory.config)
    built_in = dict(_BUILT_IN.get(model_type, {}))
    if readout.task is not Task.EMBEDDING:
        if model_type not in _HEADS or (readout.answers and model_type != "qwen3"):
            return "llama.cpp has no scoring head for it"
        if model_type == "qwen3" and config.problem_type not in (None, "single_label_classification"):
            return "llama.cpp would take a softmax of its scores"
        if model_type == "qwen3" and readout.task is Task.CLASSIFICATION and len(labels_of(inventory.config)) == 1:
            return "llama.cpp would take a softmax of its one score"
        built_in |= _MODERNBERT_HEAD if model_type == "modernbert" else {}
    elif len(readout.pooling) > 1 or readout.pooling[0] not in _POOLING:
        return f"llama.cpp has no pooling by {' and '.join(readout.pooling)}"
    elif not readout.pools_prompt and (readout.query_prompt or readout.passage_prompt):
        return "llama.cpp would pool the prompt's tokens too"
    elif readout.dense and not _takes_dense(inventory):
        return f"llama.cpp would leave out its dense layer, {readout.dense[0].folder}"
    if model_type == "modernbert":
        period = global_period(config.layer_types)
        if any((kind == _GLOBAL) != (layer % period == 0) for layer, kind in enumerate(config.layer_types)):
            return "llama.cpp needs its layers of global attention to be evenly spaced"
    other = next((key for key, value in built_in.items() if getattr(config, key, value) != value), None)
    return other and f"llama.cpp would ignore {other} = {getattr(config, other)}"


def global_period(layer_types: list[str]) -> int:
    """Return how far apart ModernBERT's first two layers of global attention are."""
    return [*layer_types, _GLOBAL].index(_GLOBAL, 1)


def _takes_dense(inventory: Inventory) -> bool:
    """Return whether the dense layers are like EmbeddingGemma's, the only ones that llama.cpp applies."""
    assert inventory.readout
    dense = inventory.readout.dense
    is_plain = all(layer.activation == "Identity" and not layer.bias for layer in dense)
    is_gemma = inventory.graph.model_type == "gemma3_text" and is_bidirectional(inventory)
    return is_gemma and is_plain and len(dense) == 2 and dense[-1].out_features == inventory.hidden


def is_bidirectional(inventory: Inventory) -> bool:
    """Return whether a model of a decoder's type lets its tokens attend to later ones."""
    return bool(inventory.config.get("use_bidirectional_attention")) or inventory.config.get("is_causal") is False


def is_of_backbone(inventory: Inventory, weight: Weight) -> bool:
    """Return whether a weight is for the converter: any of a model that generates, and otherwise none of the head."""
    if not inventory.readout:
        return True
    is_of_head = weight.name.rpartition(".")[0] in _head_modules(inventory)
    return not is_of_head and not inventory.graph.used.isdisjoint(weight.fills)


def _head_modules(inventory: Inventory) -> dict[str, str]:
    return {} if inventory.task is Task.EMBEDDING else _HEADS.get(inventory.graph.model_type, {})


def with_head(layout: Layout, inventory: Inventory, store: Store | None = None) -> Layout:
    """Return a backbone's layout with the tensors of its readout. Without the `store`, dense layers are zeros."""
    if not inventory.readout:
        return layout
    nodes = _head_nodes(inventory)
    for name, layer in zip(_DENSE_NAMES, inventory.readout.dense, strict=False):
        shape = layer.out_features, layer.in_features
        nodes[f"{name}.weight"] = Constant(
            shape, load_dense(layer, store)[0] if store else torch.zeros(()).expand(shape)
        )
    head = {name: Stored(name, node.shape, node, "F32") for name, node in nodes.items()}
    return Layout(layout.architecture, layout.tensors | head)


def _head_nodes(inventory: Inventory) -> dict[str, Node]:
    assert inventory.readout
    modules = _head_modules(inventory)
    nodes: dict[str, Node] = {}
    for weight in inventory.weights.values():
        module, _, kind = weight.name.rpartition(".")
        if module in modules:
            nodes[f"{modules[module]}.{kind}"] = Leaf(weight.shape, weight.name)
    if inventory.graph.model_type == "qwen3" and inventory.task is Task.RANKING:
        # llama.cpp gives the first entry of a softmax. Beside a row of zeros, that is the sigmoid of a single score.
        width = inventory.hidden
        rows = list(nodes.values())
        for token in inventory.readout.answers:
            head = inventory.answer_weight
            rows.append(View((1, width), Leaf(head.shape, head.name), (width, 1), token * width))
        rows.append(Constant((1, width), torch.zeros(1, width)))
        nodes["cls.output.weight"] = Join((2, width), tuple(rows[:2]), 0)
    return nodes


def _pooling_type(inventory: Inventory) -> PoolingType | None:
    assert inventory.readout
    return _POOLING.get(inventory.readout.pooling[0]) if inventory.task is Task.EMBEDDING else PoolingType.RANK


def add_readout_keys(writer: GGUFWriter, inventory: Inventory) -> None:
    """Write the pooling, the labels and the sizes of dense layers, in place of any that the converter gave."""
    assert inventory.readout
    keys = {"pooling_type": GGUFValue(_pooling_type(inventory), GGUFValueType.UINT32)}
    if inventory.task is not Task.EMBEDDING:
        says_yes = inventory.graph.model_type == "qwen3" and inventory.task is Task.RANKING
        labels = ["yes", "no"] if says_yes else labels_of(inventory.config)
        keys["classifier.output_labels"] = GGUFValue(labels, GGUFValueType.ARRAY, GGUFValueType.STRING)
    if is_bidirectional(inventory):
        keys["attention.causal"] = GGUFValue(False, GGUFValueType.BOOL)
    for name, layer in zip(_DENSE_NAMES, inventory.readout.dense, strict=False):
        keys[f"{name}_feat_in"] = GGUFValue(layer.in_features, GGUFValueType.UINT32)
        keys[f"{name}_feat_out"] = GGUFValue(layer.out_features, GGUFValueType.UINT32)
    writer.kv_data[0] |= {f"{writer.arch}.{key}": value for key, value in keys.items()}


def readout_faults(file: GgufModel, inventory: Inventory) -> list[str]:
    """List what another tool's file lacks of its source's readout, which decoding takes from the source."""
    faults = []
    lacking = [name for name in with_head(Layout(file.architecture, {}), inventory).tensors if name not in file.tensors]
    if lacking:
        faults.append(f"the file lacks {lacking[0]}, so llama.cpp gives other outputs than the source")
    stated = file.get(".pooling_type")
    if inventory.task is Task.EMBEDDING and stated is not None and stated != _pooling_type(inventory):
        faults.append("the file names another pooling than the source's")
    return faults


class TypesByPosition(Transform):
    """Moves the second token type into the table of positions, for a runtime that gives every token the first."""

    name = "types by position"

    def changes(self, weight: Weight) -> bool:
        return weight.part in ("position_embeddings", "token_type_embeddings")

    def apply(self, weight: Weight, part: slice, before: Weights) -> Tensor:
        of_types = next(other for other in before.inventory.weights.values() if other.part == "token_type_embeddings")
        types = before.load(of_types).float()
        if weight is of_types:
            return types[:1].expand_as(types)[part].clone()
        positions = before.load(weight).float().clone()
        positions[SECOND_TEXT_START:] += types[1] - types[0]
        return positions[part]
