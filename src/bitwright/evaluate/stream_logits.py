"""`python stream_logits.py RUNTIME MODEL IDS THREADS [LIBRARY]` writes a runtime's logits for the windows in IDS.

The output is the vocabulary's size as an int32, and then a float32 row for each token. This runs in the runtime's own
environment, so it imports nothing of Bitwright.
"""

import ctypes
import os
import sys
from collections.abc import Iterator
from ctypes import POINTER, c_bool, c_char_p, c_float, c_int8, c_int32, c_uint32, c_void_p
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np


class _Parameters(ctypes.Structure):
    """A model's or a context's. Their fields come and go, so all but a context's first two pass unread."""

    _fields_ = (("n_ctx", c_uint32), ("n_batch", c_uint32), ("rest", c_void_p * 127))


class _Batch(ctypes.Structure):
    _fields_ = (
        ("n_tokens", c_int32),
        ("token", POINTER(c_int32)),
        *((name, c_void_p) for name in ("embd", "pos", "n_seq_id", "seq_id")),
        ("logits", POINTER(c_int8)),
    )


def llama_cpp(file: str, windows: Any, threads: int, library: str) -> Iterator[Any]:
    """Through its library, since none of its programs takes token ids and gives every token's logits."""
    llama = ctypes.CDLL(library)

    def call(name: str, result: Any, *arguments: Any) -> Any:
        function = llama[f"llama_{name}"]
        function.restype = result
        value = function(*arguments)
        if result is c_void_p and not value:
            sys.exit(f"llama_{name} failed")
        return c_void_p(value) if result is c_void_p else value

    folder = Path(library).parent
    ggml = ctypes.CDLL(str(min(folder.glob("*ggml.*"))))
    for place in (folder, folder.with_name("bin")):
        ggml.ggml_backend_load_all_from_path(c_char_p(os.fsencode(place)))
    call("backend_init", None)
    model = call("model_load_from_file", c_void_p, os.fsencode(file), call("model_default_params", _Parameters))
    settings, length = call("context_default_params", _Parameters), windows.shape[1]
    settings.n_ctx = settings.n_batch = max(length, 512)
    context = call("init_from_model", c_void_p, model, settings)
    call("set_n_threads", None, context, threads, threads)
    size = call("vocab_n_tokens", c_int32, call("model_get_vocab", c_void_p, model))
    for window in windows:
        call("memory_clear", None, call("get_memory", c_void_p, context), c_bool(True))
        batch = _Batch(length, (c_int32 * length)(*window), logits=(c_int8 * length)(*[1] * length))
        if status := call("decode", c_int32, context, batch):
            sys.exit(f"llama_decode failed with status {status}")
        yield np.ctypeslib.as_array(call("get_logits", POINTER(c_float), context), (length, size))


def mlx(loader: str, folder: str, windows: Any) -> Iterator[Any]:
    sys.modules["torch"] = None  # type: ignore[assignment]  # Transformers would import it, which triples the cost
    mx, model = import_module("mlx.core"), import_module(f"{loader}.utils").load_model(Path(folder), lazy=True)
    for window in windows:
        if loader == "mlx_lm":
            logits = model[0](mx.array(window)[None])
        else:
            cache = import_module("mlx_vlm.models.cache").make_prompt_cache(model.language_model)
            logits = model(mx.array(window)[None], pixel_values=None, mask=None, cache=cache)
        yield np.array(getattr(logits, "logits", logits).astype(mx.float32))[0]


def vllm(folder: str, windows: Any) -> Iterator[Any]:
    """It scores a token of the prompt given those before it, so each window gets one more."""
    os.environ |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    package, length = import_module("vllm"), windows.shape[1]
    small = {"max_model_len": length + 2, "max_num_seqs": 1, "enforce_eager": True, "enable_prefix_caching": False}
    llm = package.LLM(folder, max_logprobs=-1, skip_tokenizer_init=True, language_model_only=True, **small)
    asked = package.SamplingParams(max_tokens=1, prompt_logprobs=-1, flat_logprobs=True, detokenize=False)
    for window in windows.tolist():
        (output,) = llm.generate([{"prompt_token_ids": [*window, window[0]]}], asked, use_tqdm=False)
        flat = output.prompt_logprobs
        ids, values = (np.array(own).reshape(length, -1) for own in (flat.token_ids, flat.logprobs))
        rows = np.empty((length, ids.max() + 1))
        np.put_along_axis(rows, ids, values, 1)
        yield rows


def main(runtime: str, model: str, ids: str, threads: str, library: str = "") -> None:
    windows = np.load(ids)
    with os.fdopen(os.dup(1), "wb") as output:
        os.dup2(2, 1)  # whatever the runtime prints
        if runtime == "llama.cpp":
            each = llama_cpp(model, windows, int(threads), library)
        else:
            each = vllm(model, windows) if runtime == "vLLM" else mlx(runtime.replace("-", "_"), model, windows)
        for index, logits in enumerate(each):
            output.write(b"" if index else np.int32(logits.shape[1]).tobytes())
            output.write(np.ascontiguousarray(logits, np.float32).data)
            output.flush()


if __name__ == "__main__":
    main(*sys.argv[1:])
