"""Load the weights of a dense layer that follows an embedder's pooling."""

from safetensors import SafetensorError
from safetensors.torch import load
from torch import Tensor

from bitwright.errors import BitwrightError
from bitwright.store.files import Store
from bitwright.store.layout import SINGLE
from bitwright.store.readout import Dense


def load_dense(layer: Dense, store: Store) -> tuple[Tensor, Tensor | None]:
    """Return the weight [out, in] and the bias, in float32."""
    file = f"{layer.folder}/{SINGLE}"
    try:
        tensors = load(store.read(file) or b"")
    except SafetensorError:
        tensors = {}
    shapes: dict[str, tuple[int, ...]] = {"linear.weight": (layer.out_features, layer.in_features)}
    if layer.bias:
        shapes["linear.bias"] = (layer.out_features,)
    if shapes != {name: tensor.shape for name, tensor in tensors.items()}:
        raise BitwrightError(f"{store.locate(file)} is damaged, or does not fit its config. Fetch the model again.")
    return tensors["linear.weight"].float(), tensors["linear.bias"].float() if layer.bias else None
