import os
import shutil
import sys
from pathlib import Path

import pytest
from hypothesis import settings

# No test may reach the Hub or use the developer's login. Those that need a Hub serve one on loopback.
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112 - its workers would otherwise starve on a busy machine
# Tests run side by side. Those that use two threads take ten times as long if the threads spin while they wait.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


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
    """Sets the sizes of the CPU's batches."""
    from bitwright.backend.device import Backend, BatchSizes

    return lambda **sizes: monkeypatch.setattr(Backend, "largest_batches", lambda *_: BatchSizes(**sizes))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture(scope="session")
def samples():
    """Other tools' real files, for the few tests that can use them. They are not part of this repository."""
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
    """A tiny model of any family, made once."""
    import tiny

    root = tmp_path_factory.mktemp("families")

    def get(name):
        family, settings = tiny.VARIANTS.get(name, (name, {}))
        return root / name if (root / name).exists() else tiny.make(root / name, family, **settings)

    return get


@pytest.fixture(autouse=True, scope="module")
def _no_runtimes(request):
    """As for a user with none installed. A trial costs seconds, and test_trial.py has those.

    Most tests also go without plain rounding, which is one more model to run.
    """
    with pytest.MonkeyPatch.context() as patch:
        if request.path.name != "test_trial.py":
            patch.setattr("bitwright.pipeline.source.check_runtime", lambda _target: [])
        if request.path.name != "test_runtimes.py":
            patch.setattr("bitwright.pipeline.output._quick_scorer", lambda *_: None)
        if request.path.parent.name not in ("evaluate", "report") and request.path.name != "test_devices.py":
            patch.setattr("bitwright.pipeline.output._plain_rounding", lambda *_: None)
        yield


@pytest.fixture(scope="module")
def llama_cpp_on_path():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", str(Path(sys.prefix, "llama/bin")), prepend=os.pathsep)
        if not shutil.which("llama-perplexity"):
            pytest.skip("llama.cpp is not installed")
        yield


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
