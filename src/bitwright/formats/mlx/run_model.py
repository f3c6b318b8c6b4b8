"""`python run_model.py mlx_lm|mlx_vlm FOLDER` saves the logits of the folder's model for the ids.npy beside it."""

import sys
from importlib import import_module
from pathlib import Path

import numpy as np


def save_logits(loader: str, folder: Path) -> None:
    """Run the folder's model on its ids.npy, and save logits.npy [tokens, vocabulary] beside that."""
    mx = import_module("mlx.core")
    utils = import_module(f"{loader}.utils")
    ids = mx.array(np.load(folder / "ids.npy"))[None]
    print("loading", flush=True)
    if loader == "mlx_lm":
        logits = utils.load_model(folder, lazy=True)[0](ids)
    else:
        model = utils.load_model(folder, lazy=True)
        cache = import_module("mlx_vlm.models.cache").make_prompt_cache(model.language_model)
        logits = model(ids, pixel_values=None, mask=None, cache=cache)
    np.save(folder / "logits.npy", np.array(getattr(logits, "logits", logits).astype(mx.float32))[0])


if __name__ == "__main__":
    sys.modules["torch"] = None  # type: ignore[assignment]  # Transformers would import it, which triples the cost
    save_logits(sys.argv[1], Path(sys.argv[2]))
