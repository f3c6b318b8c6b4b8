"""What a new user meets: runtimes' names, defaults, mistakes in the options, the forecast and the closing lines."""

import math
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
from running import Listener, cli, cli_json

import bitwright
from bitwright.formats.targets import Target, find_target
from bitwright.progress import Step
from bitwright.report.progress import Timekeeper
from bitwright.report.terminal import show
from bitwright.store.locate import hub_name, without_revision

QUICK = "--effort", "quick"


@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("Ollama", Target("gguf", "Ollama")),
        ("LLAMA.CPP", Target("gguf", "llama.cpp")),
        ("llama-cpp", Target("gguf", "llama.cpp")),
        ("LM Studio", Target("gguf", "LM Studio")),
        ("vLLM", Target("compressed-tensors", "vLLM")),
        ("GGUF", Target("gguf")),
        ("compressed_tensors", Target("compressed-tensors")),
    ],
)
def test_a_runtime_or_a_format_is_named_in_any_case(name, target):
    assert find_target(name) == target


@pytest.mark.parametrize(
    ("to", "folder", "size", "line"),
    [
        ("ollama", "dense-gguf", "--like Q4_K_M", "ollama create dense-gguf -f dense-gguf/Modelfile && ollama run"),
        ("llama.cpp", "dense-gguf", "--like Q4_K_M", "llama-cli -m dense-gguf/model.gguf"),
        ("mlx", "dense-mlx", "--bpw 5.1", "mlx_lm.chat --model dense-mlx"),
        ("vllm", "dense-compressed-tensors", "--bits 4", "vllm serve dense-compressed-tensors"),
    ],
)
def test_a_model_and_a_runtime_are_enough(dense, tmp_path, monkeypatch, to, folder, size, line):
    monkeypatch.chdir(tmp_path)
    done = cli("quantize", dense, "--to", to, *QUICK)
    lines = done.stdout.splitlines()
    assert [path.name for path in tmp_path.iterdir()] == [folder]
    assert sum(math.ceil(len(printed) / 80) for printed in lines) <= 10 and lines[-1].strip().startswith(line)
    assert f"No size was given, so it is {size}." in done.stderr
    assert f"--to {to} {size} " in Path(folder, "README.md").read_text()
    assert done.stderr.index("Time ") < done.stderr.index("Checking the weights")


def test_the_printed_line_keeps_an_awkward_folder_as_one_word(dense, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = "-my model; $(x)"
    words = shlex.split(cli_json("quantize", dense, "--to", "ollama", f"--output={name}", *QUICK)["run"])
    assert words == ["ollama", "create", "my-model-x", "-f", f"./{name}/Modelfile", "&&", "ollama", "run", "my-model-x"]


def test_the_line_for_transformers_runs(dense, out, capsys):
    _, _, program = shlex.split(cli_json("quantize", dense, "--to", "transformers", "-o", out, *QUICK)["run"])
    exec(program)
    assert "generated_text" in capsys.readouterr().out


def test_the_default_format_says_where_it_runs(dense, out, monkeypatch):
    monkeypatch.setattr("platform.system", lambda: "Linux")
    assert "--to ollama" in cli("quantize", dense, "--bits", 4, "-o", out, *QUICK).stderr


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ("--to gguf --bits q4_k_m", "Use --like Q4_K_M"),
        ("--bits W4A16", "--to vllm --bits 4"),
        ("--to awq", "--to vllm --bits 4"),
        ("--to GPTQ", "--to autoround --bits 4"),
        ("--to gguf -o my.gguf", "-o my --name my"),
        ("--fit 16", "--fit 16GB"),
        ("--to ollama --hadamard 64", "--to llama.cpp"),
        ("--to ollama --fit 8GB --host-memory 32GB", "--to llama.cpp"),
        ("--to gguf --host-memory 32GB", "goes with --fit"),
    ],
)
def test_a_habit_is_pointed_to_what_was_meant(options, said):
    assert said in cli("quantize", "absent", *options.split(), code=2).stderr


def test_all_mistakes_come_at_once_and_before_torch():
    program = "import sys\nfrom bitwright.cli.main import main\ntry: main()\nfinally: print('torch' in sys.modules)"
    options = ["--to", "olama", "--fit", "16", "--bits", "Q4_K_M", "--effort", "high", "-o", "my.gguf"]
    done = subprocess.run([sys.executable, "-c", program, "quantize", "x", *options], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "False\n")
    assert "There are 6 problems" in done.stderr and done.stderr.count("\n- ") == 6


def test_help_opens_with_three_examples():
    for command in ([], ["quantize"]):
        assert cli(*command, "--help").stdout.partition("Options")[0].count("bitwright quantize Qwen") == 3


@pytest.mark.parametrize("host", ["hf.co/", "huggingface.co/", "HF.CO/", "www.huggingface.co/"])
def test_a_hub_id_may_have_its_host(host):
    assert hub_name(f"{host}owner/name@v1") == ("owner/name", "v1")
    assert without_revision(f"https://{host}owner/name/tree/main/").endswith("/owner/name")


@pytest.mark.parametrize(("fit", "is_generous"), [("1GB", True), ("250kB", False)])
def test_a_generous_fit_says_that_eight_bits_would_do(dense, fit, is_generous):
    bitwright.plan(dense, to="gguf", fit=fit, context=8, effort="quick", reporter=(listener := Listener()))
    assert any("8 bits would do" in notice for notice in listener.notices) == is_generous


def test_a_budget_keeps_to_the_widths_that_its_runtime_has(tmp_path):
    source = tiny.make(tmp_path / "source", hidden_size=128, intermediate_size=256)

    def widths(to):
        plan = bitwright.plan(source, to=to, bpw=9, hardware="ampere", effort="quick")
        return {tensor.scheme.partition("/")[0] for tensor in plan.tensors} - {"float"}

    assert widths("sglang") <= {"4", "8"} and not widths("vllm") <= {"4", "8"}
    with pytest.raises(bitwright.BitwrightError, match=r"SGLang would not run it.*--to compressed-tensors"):
        bitwright.plan(source, to="sglang", bits=3, effort="quick")


def test_what_ollama_would_get_wrong_is_refused_before_the_work(tmp_path, out):
    yarn = {"rope_type": "yarn", "rope_theta": 37.0, "factor": 4.0, "original_max_position_embeddings": 16}
    source = tiny.make(tmp_path / "source", "qwen3", rope_parameters=yarn | {"beta_fast": 4.0})
    with pytest.raises(bitwright.BitwrightError, match=r"betas for YaRN.*--to gguf"):
        bitwright.quantize(source, out, to="ollama", reporter=(listener := Listener()))
    assert not listener.stages


class Forecasting(Listener):
    wants_forecast = True

    def forecast(self, forecast):
        assert "Checking the weights" not in self.stages
        self.expected = forecast


def test_the_forecast_names_the_stages_that_then_run(dense, text, tmp_path):
    settings = {"to": "gguf", "calibration": text, "tokens": 4096, "work_dir": tmp_path / "work"}
    result = bitwright.quantize(dense, tmp_path / "first", like="Q4_K_M", reporter=(first := Forecasting()), **settings)
    titles = [step.title for step in first.expected.steps if step.seconds]
    assert titles == [title for title in first.stages if title in titles] and "Validating" in titles
    assert first.expected.sizes[0][0] == pytest.approx(result.plan.bytes, rel=0.03)
    assert first.expected.quick_seconds < sum(step.seconds for step in first.expected.steps)

    bitwright.quantize(dense, tmp_path / "more", like=["Q8_0", "Q5_0"], reporter=(more := Forecasting()), **settings)
    titles = [step.title for step in more.expected.steps if not step.is_likely_saved]
    assert "Measuring" not in titles and titles.count("Rounding") == 2


@pytest.mark.parametrize("slowness", [0.5, 1, 2])
def test_the_time_left_is_that_of_the_whole_job_at_its_real_pace(slowness):
    now = 0.0
    keeper = Timekeeper(lambda: now)
    keeper.expect([Step("skipped", 50, is_likely_saved=True), Step("first", 400), Step("second", 600)])
    assert keeper.left() == 1000
    with keeper.stage("first", 4) as advance:
        now += 300 * slowness
        advance(3)
        assert keeper.elapsed + keeper.left() == pytest.approx(1000 * slowness, rel=0.25)
        with keeper.stage("not foreseen", 1):
            assert keeper.title == "not foreseen" and keeper.left() > 300
        now += 100 * slowness
    with keeper.stage("second", 1) as advance:
        now += 600 * slowness
        advance(1)
        assert keeper.left() == 0


def test_a_terminal_breaks_prose_between_words_and_leaves_commands_whole(monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "20")
    show("Its perplexity is higher: a-long/path/that/stays/whole")
    show("  ollama create a -f b && ollama run a")
    assert capsys.readouterr().out.splitlines() == [
        *("Its perplexity is", "higher:", "a-long/path/that/stays/whole"),
        "  ollama create a -f b && ollama run a",
    ]
