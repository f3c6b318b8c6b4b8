"""The fixtures that all tests share, and the rules that give each test its target in the Makefile."""

import gc
import hashlib
import json
import os
import shutil
import sys
from contextlib import ExitStack, contextmanager
from functools import wraps
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from hypothesis import settings

# No test may reach the Hub or use the developer's login. Those that need a Hub serve one on loopback.
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112 - its workers would otherwise starve on a busy machine
# Tests run side by side. Those that use two threads take ten times as long if the threads spin while they wait.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
# On a CPU, MLX runs a C++ compiler for each fused kernel, which takes over a second each time.
os.environ["MLX_DISABLE_COMPILE"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

#: `make test` runs a test that has a parameter named `family` on these, and `make test-families` on the others.
CORE_FAMILIES = ("llama", "granitemoe", "qwen3_moe", "qwen3_5_text")

#: A test that uses one of these fixtures gets that marker.
FIXTURE_MARKERS = {"converter": "families", "llama_cpp": "system", "llama_cpp_on_path": "system", "ollama": "system"}


def _usual_rates():
    from bitwright.pipeline.duration import Work

    return Work(1e11, 2e11, 4e11, 4e9, 1.0)


#: The steps that a job takes only in modules that name them, as in `pytestmark = pytest.mark.job_steps("trial")`.
#: Each costs about as much as a tiny job, or more. The values are a step's function, and what stands in for it.
OPTIONAL_STEPS = {
    "trial": ("bitwright.pipeline.source.check_runtime", lambda *_: []),
    "runtime": ("bitwright.pipeline.output._quick_scorer", lambda *_: None),
    "plain_rounding": ("bitwright.pipeline.output._plain_rounding", lambda *_: None),
    "timing": ("bitwright.pipeline.duration.measure_rates", lambda *_: _usual_rates()),
}


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the garbage collector away from the million objects that importing torch and Transformers makes."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_itemcollected(item):
    """Add the markers that follow from a test's fixtures, its need of a GPU and its family."""
    for fixture, marker in FIXTURE_MARKERS.items():
        if fixture in item.fixturenames:
            item.add_marker(marker)
    if item.get_closest_marker("device") and not sys.modules["torch"].cuda.is_available():
        item.add_marker(pytest.mark.skip(reason="there is no CUDA device"))
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    if "family" in parameters and parameters["family"] not in CORE_FAMILIES:
        item.add_marker("families")


@pytest.fixture(autouse=True, scope="module")
def _skip_optional_steps(request):
    """Leave out each of OPTIONAL_STEPS that the module's `job_steps` marker does not name."""
    marker = request.node.get_closest_marker("job_steps")
    wanted = set(marker.args) if marker else set()
    assert wanted <= OPTIONAL_STEPS.keys(), "The marker names a step that does not exist."
    with pytest.MonkeyPatch.context() as patch:
        for step, (function, stand_in) in OPTIONAL_STEPS.items():
            if step not in wanted:
                patch.setattr(function, stand_in)
        yield


@pytest.fixture(autouse=True, scope="session")
def _skip_fsync():
    """Waiting for the disk takes a sixth of a tiny job, and only a power cut would show the difference."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: None)
        yield


def _must_pass(command):
    @wraps(command)
    def checked(*arguments, **options):
        result = command(*arguments, **options)
        if not result.passed:
            failures = getattr(result, "quantized", result).failures
            pytest.fail(f"The output failed its closing checks: {' '.join(failures)}")
        return result

    return checked


@pytest.fixture(autouse=True, scope="session")
def _outputs_must_pass():
    """Fail a test whose output fails its closing checks. The product only records that in its result."""
    import bitwright

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bitwright, "quantize", _must_pass(bitwright.quantize))
        patch.setattr(bitwright, "convert", _must_pass(bitwright.convert))
        yield


@pytest.fixture
def output_may_fail(monkeypatch):
    """Let `quantize`, in Python or on the command line, give an output that failed its closing checks."""
    import bitwright

    monkeypatch.setattr(bitwright, "quantize", bitwright.quantize.__wrapped__)


@pytest.fixture(scope="session")
def dense(tmp_path_factory):
    import tiny

    return tiny.make(tmp_path_factory.mktemp("models") / "dense")


@pytest.fixture(scope="session")
def moe(tmp_path_factory):
    import tiny

    return tiny.make(tmp_path_factory.mktemp("models") / "moe", "granitemoe")


@pytest.fixture(params=["dense", "moe"])
def model(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    import tiny

    path = tmp_path_factory.mktemp("text") / "calibration.txt"
    path.write_text(tiny.words(3000), encoding="utf-8")
    return path


@pytest.fixture
def calibrated(text):
    return {"calibration": text, "tokens": 2048}


@pytest.fixture
def batches(monkeypatch):
    """Return a function that sets the sizes of the CPU's batches."""
    from bitwright.backend.device import Backend, BatchSizes

    return lambda **sizes: monkeypatch.setattr(Backend, "largest_batches", lambda *_: BatchSizes(**sizes))


@pytest.fixture
def recipe():
    """Return a function that changes constants of the recipe until the test ends."""
    from bitwright.recipe import varied_recipe

    with ExitStack() as stack:
        yield lambda **changes: stack.enter_context(varied_recipe(**changes))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Serves a folder as the repository owner/model, for download too. Afterwards, offline mode is on."""
    import serving
    from huggingface_hub import constants
    from serving import COMMIT, serve

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(serving.Handler, "do_HEAD", serving.Handler.do_GET, raising=False)

    @contextmanager
    def open_hub(root, interfere=lambda _: False):
        def answer(request):
            path = unquote(urlsplit(request.path).path)
            if interfere(request):
                return True
            if path.startswith("/api/"):
                names = [{"rfilename": file.relative_to(root).as_posix()} for file in root.rglob("*") if file.is_file()]
                return request.reply(200, json.dumps({"sha": COMMIT, "siblings": names}).encode())
            if "Range" in request.headers:
                return False
            data = (root / path.partition(f"/resolve/{COMMIT}/")[2]).read_bytes()
            headers = {"X_Repo_Commit": COMMIT, "ETag": hashlib.sha256(data).hexdigest(), "Content_Length": len(data)}
            return request.reply(200, b"" if request.command == "HEAD" else data, **headers)

        with serve(root, answer) as server, monkeypatch.context() as patch:
            patch.setattr(constants, "ENDPOINT", server.url)
            patch.setattr(
                constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
            )
            patch.setattr(constants, "HF_HUB_OFFLINE", False)
            patch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
            yield server

    return open_hub


@pytest.fixture(scope="session")
def samples():
    """Return the folder of other tools' real files, which are not part of this repository."""
    folder = Path(__file__).parents[2] / "shared" / "samples"
    if not folder.is_dir():
        pytest.skip("there is no folder of samples beside the checkout")
    return folder


@pytest.fixture(scope="session")
def glm(tmp_path_factory):
    import sparse

    return sparse.glm_5_2(tmp_path_factory.mktemp("models") / "glm")


@pytest.fixture(scope="session")
def source_of(tmp_path_factory):
    """Return a function that gives the folder of a tiny model of any family, and makes each only once."""
    import tiny

    root = tmp_path_factory.mktemp("families")

    def get(name):
        family, settings = tiny.VARIANTS.get(name, (name, {}))
        return root / name if (root / name).exists() else tiny.make(root / name, family, **settings)

    return get


@pytest.fixture(scope="module")
def llama_cpp_on_path():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", str(Path(sys.prefix, "llama/bin")), prepend=os.pathsep)
        if not shutil.which("llama-perplexity"):
            pytest.skip("llama.cpp is not installed")
        yield


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    from runtimes import ollama_server

    with ollama_server(tmp_path_factory.mktemp("ollama")) as server:
        yield server


@pytest.fixture(scope="session")
def reader_of(tmp_path_factory):
    """Return a function that gives the folder of a tiny embedder, reranker or classifier, and makes each only once."""
    import readers

    root = tmp_path_factory.mktemp("readers")
    return lambda name: root / name if (root / name).exists() else readers.make(root / name, name)


@pytest.fixture
def native_llama_cpp(monkeypatch):
    """Put on PATH the native build of the pinned llama.cpp, in the checkout that LLAMA_CPP names."""
    if "LLAMA_CPP" not in os.environ:
        pytest.skip("LLAMA_CPP names no checkout with a native build")
    monkeypatch.setenv("PATH", str(Path(os.environ["LLAMA_CPP"], "build/bin")), prepend=os.pathsep)


@pytest.fixture(scope="session")
def converter():
    from bitwright.formats.gguf.checkout import cache_folder

    if not cache_folder().is_dir():
        pytest.skip("llama.cpp's converter has not been fetched")
    return cache_folder()


@pytest.fixture
def no_converter(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "no-cache"))


@pytest.fixture(autouse=True, scope="module")
def _own_processors():
    """Importing a model of mlx-vlm makes AutoProcessor return mlx-vlm's classes, for the rest of the process."""
    from transformers import AutoProcessor

    original = vars(AutoProcessor)["from_pretrained"]
    yield
    AutoProcessor.from_pretrained = original


@pytest.fixture(autouse=True, scope="session")
def _ray_heads_only_on_loopback():
    """Fail a test that would start a Ray head where other machines can be reached."""
    from loopback import is_isolated

    def refuse(_ray):
        pytest.fail("A test that starts a Ray head needs the decorator `loopback_only`.")

    with pytest.MonkeyPatch.context() as patch:
        if not is_isolated():
            patch.setattr("bitwright.backend.ray_session._start_head", refuse)
        yield
