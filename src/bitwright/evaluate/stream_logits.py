"""`python stream_logits.py RUNTIME MODEL IDS SETTINGS` writes a runtime's logits for the windows in IDS.

The output is an int32 zero once the model is loaded, the vocabulary's size as an int32, and then a float32 row for each
token. SETTINGS is the JSON of a `ScoringSettings`. If IDS is the JSON of an `Asked`, the output is the JSON of each
prompt's greedy answer, and of the tokens per second. If it is `EXAMPLES_FILE`, with the one or two texts of each
example, there is a row for each example: its vector or its logits. This runs in the runtime's own environment, so it
imports nothing of Bitwright.
"""

import ctypes
import json
import os
import re
import struct
import sys
import time
from collections.abc import Callable
from ctypes import POINTER, c_bool, c_char_p, c_float, c_int8, c_int32, c_uint32, c_void_p
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

#: This goes to stderr once the runtime itself works. A failure before it is never the fault of the model's files.
STARTED = "The runtime has started."

EXAMPLES_FILE = "examples.json"

_RANK_POOLING = 4  # LLAMA_POOLING_TYPE_RANK
_GGML_TYPES = {32: 0, 16: 1, 8: 8, 4: 2}  # F32, F16, Q8_0 and Q4_0, by their bits
_LLAMA_DECODE = 1  # LLAMA_PROCESS_TYPE_DECODE
_TEMPLATE_TOKENS = 512  # An example has at most these, and a token for each byte of its texts.
_GPU_SHARE = 0.9  # of the memory that is free

#: From one window's token ids to its logits [length, vocabulary].
Run = Callable[[list[int]], Any]
#: From some tokens, and the count of those before them, to the logits [vocabulary] of the last.
Step = Callable[[list[int], int], Any]


class Asked(NamedTuple):
    """Prompts to be answered, with the tokens that end an answer and the most that one may have."""

    prompts: list[list[int]]
    stops: list[int]
    limit: int


class ScoringSettings(NamedTuple):
    """What the caller tells this script, as JSON."""

    threads: int
    #: The path of llama.cpp's shared library.
    library: str
    #: What llama.cpp must be told for this model, as in `RunSettings`.
    short_context: int | None
    yarn_betas: tuple[float, float] | None
    cache_bits: int
    cache_group: int
    #: Whether llama.cpp runs on the CPU, with a float32 cache and without flash attention.
    exact: bool
    #: Whether examples are to be embedded, and not scored.
    embeds: bool


class _Parameters(ctypes.Structure):
    """llama.cpp's parameters of a model or a context. Only the first eight bytes have a fixed meaning."""

    _fields_ = (("n_ctx", c_uint32), ("n_batch", c_uint32), ("rest", c_void_p * 127))


class _Batch(ctypes.Structure):
    _fields_ = (
        ("n_tokens", c_int32),
        ("token", POINTER(c_int32)),
        *((name, c_void_p) for name in ("embd", "pos", "n_seq_id", "seq_id")),
        ("logits", POINTER(c_int8)),
    )


class LlamaCpp:
    """llama.cpp through its library, since none of its programs takes token ids and gives every token's logits."""

    def __init__(self, file: str, length: int, settings: ScoringSettings) -> None:
        self._library = ctypes.CDLL(settings.library)
        self._load_backends(Path(settings.library).parent)
        self._call("backend_init", None)
        parameters = self._context_parameters(length, settings)
        _say_started()
        model_parameters = self._call("model_default_params", _Parameters)
        no_devices = (c_void_p * 1)()
        if settings.exact:  # The first field points to a list of GPUs that ends with a null pointer.
            c_void_p.from_buffer(model_parameters).value = ctypes.addressof(no_devices)
        model = self._call("model_load_from_file", c_void_p, os.fsencode(file), model_parameters)
        self._context = self._call("init_from_model", c_void_p, model, parameters)
        self._call("set_n_threads", None, self._context, settings.threads, settings.threads)
        self._model = model
        self._vocab = self._call("model_get_vocab", c_void_p, model)
        self._vocabulary = self._call("vocab_n_tokens", c_int32, self._vocab)

    def __call__(self, tokens: list[int]) -> Any:
        """Return one window's logits, [length, vocabulary]."""
        self._evaluate(tokens, 0, len(tokens))
        return np.stack([self._logits(index) for index in range(len(tokens))])

    def step(self, tokens: list[int], before: int) -> Any:
        """Return the logits after these tokens, which follow so many others."""
        self._evaluate(tokens, before, 1)
        return self._logits(len(tokens) - 1)

    def _evaluate(self, tokens: list[int], before: int, outputs: int) -> None:
        """Run tokens that follow so many others, and have logits computed for the last `outputs` of them."""
        # An encoder has no memory.
        if not before and (memory := self._call("get_memory", POINTER(c_int8), self._context)):
            self._call("memory_clear", None, memory, c_bool(True))
        wanted = [index >= len(tokens) - outputs for index in range(len(tokens))]
        # Newer builds have llama_process, and are to lose llama_decode.
        is_newer = hasattr(self._library, "llama_process")
        status = self._process(tokens, before, wanted) if is_newer else self._decode(tokens, wanted)
        if status:
            sys.exit(f"decoding failed with status {status}")

    def _logits(self, index: int) -> Any:
        row = self._call("get_logits_ith", POINTER(c_float), self._context, index)
        return np.ctypeslib.as_array(row, (self._vocabulary,))

    def _load_backends(self, folder: Path) -> None:
        """Load ggml's back ends.

        Its functions are found through libllama, since Homebrew keeps ggml in another folder.
        Windows does not search a library's dependencies for a function, but there ggml always lies beside it.
        """
        ggml = ctypes.CDLL(str(folder / "ggml.dll")) if sys.platform == "win32" else self._library
        loaded = Path(_file_of(ggml.ggml_backend_load_all) or folder / "ggml").parent
        for place in dict.fromkeys((folder, folder.with_name("bin"), loaded, loaded.with_name("bin"))):
            ggml.ggml_backend_load_all_from_path(c_char_p(os.fsencode(place)))
        if not ggml.ggml_backend_dev_count():
            ggml.ggml_backend_load_all()  # This searches the folder that ggml was built to use.
        if not ggml.ggml_backend_dev_count():
            sys.exit("none of ggml's back ends was found")

    def _context_parameters(self, length: int, settings: ScoringSettings) -> _Parameters:
        """Return the parameters of a context for windows of this length.

        Flash attention, YaRN's betas and the cache's types are found by their default values, which have outlasted
        their offsets.
        """
        parameters: _Parameters = self._call("context_default_params", _Parameters)
        parameters.n_batch = max(length, 512)
        parameters.n_ctx = max(length, min(512, settings.short_context or 512))
        if settings.short_context and length > settings.short_context:
            # LongRoPE takes its long factors in a context beyond the original length, which is rounded up to 256.
            parameters.n_ctx = length + 256
        if settings.exact:
            parameters.n_ctx = length  # So short a context selects LongRoPE's short factors.
            # Flash attention is the last of four choices that are left open, and RoPE's base and scale follow it.
            _replace(parameters, struct.pack("4i2f", -1, -1, -1, -1, 0, 0), struct.pack("4i2f", -1, -1, -1, 0, 0, 0))
        betas = settings.yarn_betas
        if betas:
            _replace(parameters, struct.pack("4f", -1, -1, -1, -1), struct.pack("4f", -1, -1, *betas))
        cache_bits = 32 if settings.exact else settings.cache_bits
        if cache_bits != 16:
            usual = struct.pack("2P2i", 0, 0, _GGML_TYPES[16], _GGML_TYPES[16])  # after a callback and its argument
            wanted = _GGML_TYPES[cache_bits]
            _replace(parameters, usual, struct.pack("2P2i", 0, 0, wanted, wanted))
        return parameters

    def _decode(self, tokens: list[int], wanted: list[bool]) -> Any:
        count = len(tokens)
        batch = _Batch(count, (c_int32 * count)(*tokens), logits=(c_int8 * count)(*wanted))
        return self._call("decode", c_int32, self._context, batch)

    def _process(self, tokens: list[int], before: int, wanted: list[bool]) -> Any:
        batch = self._call("batch_ext_init", c_void_p, self._context)
        for position, (token, is_wanted) in enumerate(zip(tokens, wanted, strict=True), before):
            index = self._call("batch_ext_add_token", c_int32, batch, 0, token)
            self._call("batch_ext_set_pos", c_bool, batch, index, ctypes.byref(c_int32(position)))
            self._call("batch_ext_set_output_logits", c_bool, batch, index, c_bool(is_wanted))
        status = self._call("process", c_int32, self._context, _LLAMA_DECODE, batch)
        self._call("batch_ext_free", None, batch)
        return status

    def _call(self, name: str, result: Any, *arguments: Any) -> Any:
        """Call `llama_NAME`, whose result has this C type, and exit if it returns a null pointer."""
        function = self._library[f"llama_{name}"]
        function.restype = result
        value = function(*arguments)
        if result is c_void_p and not value:
            sys.exit(f"llama_{name} failed")
        return c_void_p(value) if result is c_void_p else value


class LlamaCppReadout(LlamaCpp):
    """An embedder, a reranker or a classifier in llama.cpp, which is given text as llama-server would give it."""

    def __init__(self, file: str, length: int, settings: ScoringSettings) -> None:
        super().__init__(file, length, settings)
        self._embeds = settings.embeds

    def output(self, texts: list[str]) -> Any:
        """Return an example's vector or its logits, [1, width]."""
        tokens = self._pair(*texts) if len(texts) > 1 else self._tokens(texts[0], has_ends=True)
        self._evaluate(tokens, 0, len(tokens))
        pooled = self._call("get_embeddings_seq", POINTER(c_float), self._context, 0)
        if not pooled:
            sys.exit("error loading model: the file names no type of pooling")
        width = self._call("model_n_embd_out" if self._embeds else "model_n_cls_out", c_int32, self._model)
        values = np.ctypeslib.as_array(pooled, (width,)).copy()
        if self._embeds or self._architecture() != "qwen3":
            return values[None]
        # Qwen3's scores come as probabilities, and a reranker's are those of yes and of no.
        logits = np.log(values.clip(1e-38))
        return (logits[:1] - logits[1:] if self._template() else logits)[None]

    def _context_parameters(self, length: int, settings: ScoringSettings) -> _Parameters:
        parameters = super()._context_parameters(length, settings)
        # An example must fit in one micro-batch, whose size comes next after n_batch.
        c_uint32.from_buffer(parameters, _Parameters.rest.offset).value = parameters.n_batch
        # The switch for embeddings follows a callback and its argument, and comes before three that are on.
        _replace(parameters, struct.pack("2P4?", 0, 0, False, True, True, True), struct.pack("2P?", 0, 0, True))
        if not settings.embeds:  # This is what `llama-server --reranking` sets.
            _replace(parameters, struct.pack("4i2f", -1, -1, -1, -1, 0, 0), struct.pack("2i", -1, _RANK_POOLING))
        return parameters

    def _pair(self, query: str, document: str) -> list[int]:
        if template := self._template():
            texts = {"{query}": query, "{document}": document}
            return self._tokens(re.sub(r"\{(query|document)\}", lambda place: texts[place[0]], template))
        opening, closing, between = map(self._added, ("bos", "eos", "sep"))
        return [*opening, *self._tokens(query), *closing, *between, *self._tokens(document), *closing]

    def _added(self, kind: str) -> list[int]:
        """Return a special token if the file says to add it. The separator stands in for one that is missing."""
        token = self._call(f"vocab_{kind}", c_int32, self._vocab)
        if token < 0:
            token = self._call("vocab_sep", c_int32, self._vocab)
        return [token] if self._call(f"vocab_get_add_{kind}", c_bool, self._vocab) else []

    def _tokens(self, text: str, *, has_ends: bool = False) -> list[int]:
        data = text.encode()
        tokens = (c_int32 * (4 * len(data) + 8))()
        arguments = data, len(data), tokens, len(tokens), c_bool(has_ends), c_bool(True)
        return list(tokens[: self._call("tokenize", c_int32, self._vocab, *arguments)])

    def _template(self) -> str:
        return (self._call("model_chat_template", c_char_p, self._model, b"rerank") or b"").decode()

    def _architecture(self) -> str:
        name = ctypes.create_string_buffer(64)
        self._call(
            "model_meta_val_str", c_int32, self._model, b"general.architecture", name, ctypes.c_size_t(len(name))
        )
        return name.value.decode()


def _file_of(function: Any) -> str | None:
    """Return the shared library that a function was loaded from, where the system can tell."""
    if sys.platform == "win32":
        return None
    info = (c_char_p * 4)()  # a Dl_info, whose first field is the file
    found = ctypes.CDLL(None).dladdr(ctypes.cast(function, c_void_p), info)
    return os.fsdecode(info[0]) if found and info[0] else None


def _replace(parameters: _Parameters, old: bytes, new: bytes) -> None:
    """Overwrite the first bytes of the parameters that equal `old`."""
    offset = bytes(parameters).find(old)
    if offset < 0:
        sys.exit("this build's context has other settings than expected")
    ctypes.memmove(ctypes.addressof(parameters) + offset, new, len(new))


def load_mlx(package: str, folder: str, settings: ScoringSettings) -> tuple[Run, Step]:
    """Load a model in mlx-lm or mlx-vlm, and return a function that runs a window and one that generates."""
    sys.modules["torch"] = None  # type: ignore[assignment]  # Transformers would import it, which triples the cost
    mx = import_module("mlx.core")
    load_model = import_module(f"{package}.utils").load_model
    make_cache = import_module(f"{package}.models.cache").make_prompt_cache
    mx.eval(mx.ones(1) + 1)
    _say_started()
    loaded = load_model(Path(folder))

    def quantized(layer: Any) -> Any:
        can_be = hasattr(layer, "to_quantized")
        return layer.to_quantized(group_size=settings.cache_group, bits=settings.cache_bits) if can_be else layer

    cache: list[Any] = []

    def forward(tokens: list[int], before: int) -> Any:
        ids = mx.array(tokens)[None]
        if package == "mlx_vlm":
            cache[:] = cache if before else make_cache(loaded.language_model)
            output = loaded(ids, pixel_values=None, mask=None, cache=cache)
        else:
            if not before:
                cache[:] = (quantized(layer) if settings.cache_bits < 16 else layer for layer in make_cache(loaded[0]))
            output = loaded[0](ids, cache=cache)
        return np.array(getattr(output, "logits", output).astype(mx.float32))[0]

    return lambda tokens: forward(tokens, 0), lambda tokens, before: forward(tokens, before)[-1]


def load_vllm(folder: str, length: int) -> Run:
    """Load a model in vLLM, and return a function that runs a window.

    vLLM scores a token of the prompt given those before it, so each window gets one more token.
    """
    os.environ |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    vllm = import_module("vllm")
    options: dict[str, Any] = {"max_num_seqs": 1, "enforce_eager": True, "enable_prefix_caching": False}
    options |= gpu_share(import_module("torch").cuda)
    _say_started()
    llm = vllm.LLM(
        folder, max_model_len=length + 2, max_logprobs=-1, skip_tokenizer_init=True, language_model_only=True, **options
    )
    asked = vllm.SamplingParams(max_tokens=1, prompt_logprobs=-1, flat_logprobs=True, detokenize=False)

    def run(tokens: list[int]) -> Any:
        (output,) = llm.generate([{"prompt_token_ids": [*tokens, tokens[0]]}], asked, use_tqdm=False)
        ids = np.array(output.prompt_logprobs.token_ids).reshape(length, -1)
        values = np.array(output.prompt_logprobs.logprobs).reshape(length, -1)
        rows = np.empty((length, ids.max() + 1))
        np.put_along_axis(rows, ids, values, 1)
        return rows

    return run


def load_vllm_readout(folder: str, settings: ScoringSettings) -> Callable[[list[str]], Any]:
    """Load an embedder, a reranker or a classifier in vLLM, and return a function that runs an example."""
    os.environ |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    vllm = import_module("vllm")
    options = gpu_share(import_module("torch").cuda)
    _say_started()
    llm = vllm.LLM(folder, runner="pooling", enforce_eager=True, **options)
    as_logits = vllm.PoolingParams(use_activation=False)

    def run(texts: list[str]) -> Any:
        if settings.embeds:
            return np.array([llm.embed(texts, use_tqdm=False)[0].outputs.embedding])
        if len(texts) > 1:
            return np.array([[llm.score(*texts, use_tqdm=False, pooling_params=as_logits)[0].outputs.score]])
        return np.array([llm.classify(texts, use_tqdm=False, pooling_params=as_logits)[0].outputs.probs])

    return run


def gpu_share(cuda: Any) -> dict[str, float]:
    """Return vLLM's option for its share of the GPU. By default it wants nearly all, and the caller holds a part."""
    if not cuda.is_available():
        return {}
    free, total = cuda.mem_get_info()
    return {"gpu_memory_utilization": _GPU_SHARE * free / total}


def _say_started() -> None:
    print(STARTED, file=sys.stderr, flush=True)


def answer(step: Step, asked: Asked) -> tuple[list[list[int]], float | None]:
    """Return each prompt's greedy answer with its stop token, and the tokens per second after the prompts."""
    answers = []
    seconds = []
    for prompt in asked.prompts:
        tokens = [int(step(prompt, 0).argmax())]
        while tokens[-1] not in asked.stops and len(tokens) < asked.limit:
            start = time.perf_counter()
            tokens.append(int(step(tokens[-1:], len(prompt) + len(tokens) - 1).argmax()))
            seconds.append(time.perf_counter() - start)
        answers.append(tokens)
    # The median is hardly moved by whatever else the machine does.
    return answers, 1 / float(np.median(seconds)) if seconds else None


def _load(runtime: str, model: str, file: str, settings: ScoringSettings) -> tuple[list[Any], Callable[[Any], Any]]:
    """Return the windows or the examples in a file, and the function that runs one of them."""
    if file.endswith(EXAMPLES_FILE):
        examples = json.loads(Path(file).read_bytes())
        if runtime == "vLLM":
            return examples, load_vllm_readout(model, settings)
        most_bytes = max(len("".join(texts).encode()) for texts in examples)
        return examples, LlamaCppReadout(model, _TEMPLATE_TOKENS + most_bytes, settings).output
    windows = np.load(file).tolist()
    if runtime == "llama.cpp":
        return windows, LlamaCpp(model, len(windows[0]), settings)
    if runtime == "vLLM":
        return windows, load_vllm(model, len(windows[0]))
    return windows, load_mlx(runtime.replace("-", "_"), model, settings)[0]


def main(runtime: str, model: str, ids: str, stated: str) -> None:
    """Load the model in its runtime, and write each window's logits, or the answers, to standard output."""
    settings = ScoringSettings(**json.loads(stated))
    package = runtime.replace("-", "_")
    with os.fdopen(os.dup(1), "wb") as output:
        os.dup2(2, 1)  # Whatever the runtime prints goes to stderr, and not among the logits.
        if ids.endswith(".json") and not ids.endswith(EXAMPLES_FILE):
            asked = Asked(*json.loads(Path(ids).read_bytes()))
            length = max(map(len, asked.prompts)) + asked.limit
            is_gguf = runtime == "llama.cpp"
            step = LlamaCpp(model, length, settings).step if is_gguf else load_mlx(package, model, settings)[1]
            output.write(json.dumps(answer(step, asked)).encode())
            return
        inputs, run = _load(runtime, model, ids, settings)
        output.write(np.int32(0).tobytes())
        output.flush()
        for index, window in enumerate(inputs):
            logits = run(window)
            if index == 0:
                output.write(np.int32(logits.shape[1]).tobytes())
            output.write(np.ascontiguousarray(logits, np.float32).data)
            output.flush()


if __name__ == "__main__":
    main(*sys.argv[1:])
