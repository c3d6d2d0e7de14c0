"""The command line: what it reports, that it catches wrong results, and how it refuses bad input."""

import dataclasses
import json
import math
import statistics

import pytest
import torch
from harness import intercept, problems
from tools_support import TINY

from attentile.front import dispatch
from attentile.tools import timing
from attentile.tools.bench import precompile, registry, settings, speed
from attentile.tools.workload import Workload

CPU, CUDA = torch.device("cpu"), torch.device("cuda")


@pytest.fixture(autouse=True)
def no_interpreter(monkeypatch):
    """doctor would spend most of a minute in Triton's interpreter, which conftest.py turns on without a GPU."""
    if not torch.cuda.is_available():
        monkeypatch.setattr(dispatch.BACKENDS["triton"], "declines", lambda call, device: "it needs a GPU")


@pytest.fixture
def wrong_kernel(monkeypatch):
    """The cpu back end is 1% off in its last row."""

    def wrong(run, problem):
        results = run(problem)
        if problem.d_out is None:
            results[0][:, -1] *= 1.01
        return results

    intercept(monkeypatch, "cpu", wrong)


@pytest.mark.parametrize(("device", "backend"), [("cpu", "cpu"), pytest.param("cuda", "hopper", marks=pytest.mark.gpu)])
def test_demo_checks_and_times_both_passes(command, device, backend):
    if device == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        backend = "tiled"
    status, report, _ = command("demo", "--device", device, "--json")
    assert (status, report["format"], report["failures"]) == (0, 1, [])
    assert [(x["direction"], x["backend"]) for x in report["cells"]] == [("forward", backend), ("backward", backend)]
    assert all(entry["error"] > 0 and entry["seconds"] > 0 for x in report["cells"] for entry in x["entries"])


def test_doctor_says_what_works_and_why_not(command):
    status, report, _ = command("doctor", "--json")
    on_cpu = {x["backend"]: x for x in report["backends"] if x["device"] == "cpu"}
    assert status == 0
    assert [on_cpu[x]["status"] for x in ("hopper", "cpu", "tiled")] == ["declines", "works", "works"]
    assert "CUDA" in on_cpu["hopper"]["reason"]


@pytest.mark.parametrize(
    "arguments", [["demo", "--device", "cpu"], ["doctor"], ["bench", "grid", "--lengths", "80", *TINY]]
)
def test_a_wrong_result_fails_the_command(command, wrong_kernel, arguments):
    status, out, err = command(*arguments)
    assert status == 1
    assert "FAILED" in out or "fails" in out
    assert "wrong result" in err[-1]


def test_bench_does_not_time_a_wrong_result(command, wrong_kernel):
    _, report, _ = command("bench", "grid", "--lengths", "80", *TINY, "--json")
    entries = [cell["entries"] for cell in report["speed"]["grid"]]
    assert [(ours["seconds"], theirs["seconds"] > 0) for ours, theirs in entries] == [(None, True)] * 4
    assert {x["geometric_mean"] for x in report["summary"]} == {None}


def test_bench_reports_saves_and_summarises(command, tmp_path):
    file, names = tmp_path / "run.json", ["grid", "varlen", "window", "gqa"]
    status, out, err = command("bench", *names, "--lengths", "80", *TINY, "--save", file)
    report = json.loads(file.read_text())
    assert (status, report["format"], report["complete"], list(report["speed"])) == (0, 1, True, names)
    assert "[1/7] grid" in err[0]
    for row in report["summary"]:
        races = [x["entries"] for x in report["speed"][row["suite"]] if x["direction"] == row["direction"]]
        mean = statistics.geometric_mean(ours["tflops"] / theirs["tflops"] for ours, theirs in races)
        assert row["geometric_mean"] == pytest.approx(mean)
        assert f"{mean:.3f}" in out


def test_a_peer_that_refuses_is_no_failure(command):
    status, out, _ = command("bench", "grid", "--lengths", "80", *TINY, "--peers", "cudnn,sdpa", "--pass", "forward")
    assert status == 0
    assert "cudnn was not timed" in out


@pytest.mark.slow
def test_bench_measures_memory_and_startup(command, tmp_path):
    file = tmp_path / "run.json"
    status, out, _ = command("bench", "memory", "startup", "--lengths", "256", *TINY, "--save", file)
    report = json.loads(file.read_text())
    (memory,), (_, _, kernels, *host) = report["tables"]["memory"], report["tables"]["startup"]
    assert status == 0
    assert memory["figures"]["tensors MiB"] == 8 * 256 * 64 * 4 / 2**20
    assert kernels["figures"]["forward kernels"] == 1
    assert [x["label"] for x in host] == ["attentile", "sdpa", "packed", "padded", "paged", "biased", "dropout"]
    assert "empty cache" in out


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["frobnicate"], "frobnicate"),
        (["doctor", "--verbose"], "--verbose"),
        (["demo", "--device", "tpu"], "--device"),
        (["demo", "--device", "cuda:99"], "cuda:99"),
        (["bench", "everything"], "everything"),
        (["bench", "--dtype", "int8"], "--dtype"),
        (["bench", "--dims", "64/"], "--dims"),
        (["bench", "--lengths", "-1"], "--lengths"),
        (["bench", "--lengths", "12,288"], "one number or several: write 12288"),
        (["bench", "--tokens", ""], "--tokens"),
        (["bench", "--rounds", "0"], "--rounds"),
        (["bench", "--backend", "fastest"], "--backend"),
        (["bench", "--shape", "2,8k,128"], "--shape"),
        (["bench", "--shape", "2,8k,32/5,128"], "must divide"),
        (["bench", "--shape", "2,8k,32,128", "--dims", "64"], "--dims"),
        (["bench", "--kernel", "math"], "module:function"),
        (["bench", "--kernel", "math:attend"], "attend"),
        (["bench", "--kernel", "math:pi"], "not a function"),
        (["bench", "memory", "--kernel", "math:sin"], "--kernel needs"),
        (["bench", "bounds", "--device", "cpu"], "nothing to measure"),
        (["bench", "grid", "--load", "run.json"], "--load"),
        (["bench", "--load", "run.json", "--html", "run.json"], "overwrite"),
        (["bench", "--compare", "no.json", "nor.json"], "no.json"),
        (["bench", "--save", "no/such/folder/run.json"], "no/such/folder"),
    ],
)
def test_bad_input_gets_one_line(refusal, arguments, named):
    assert named in refusal(*arguments)


def test_the_gpu_suites_are_the_standard_ones():
    defaults = settings.defaults("cuda", 16)
    grid = speed.grid_workloads(defaults, CUDA)
    assert {(x.dtype, x.batch * x.length, x.heads * x.dim) for x in grid} == {("bf16", 16384, 2048)}
    assert sorted((x.dim, x.length, x.causal) for x in grid) == [
        (dim, length, causal) for dim in (64, 128, 256) for length in (1024, 4096, 16384) for causal in (False, True)
    ]
    assert [x.label for x in registry.steps("window", defaults, CUDA)] == ["bf16 (2, 8192, 16, 128) window 1024"]


def test_precompiling_calls_each_kind_of_kernel(monkeypatch):
    seen = problems(monkeypatch, "cpu")
    chosen = dataclasses.replace(settings.defaults("cuda", 16), lengths=(8, 16), masks=("causal",))
    precompile.run(registry.steps("gqa", chosen, CPU))
    calls = [("forward" if x.d_out is None else "backward", x.q.shape[1]) for x in seen]
    assert sorted(calls) == [("backward", 8), ("backward", 16), ("forward", 8), ("forward", 16)]


@pytest.mark.parametrize(("causal", "window"), [(False, None), (True, None), (True, 250), (True, 2000)])
def test_flops_count_kept_scores(causal, window):
    kept = torch.ones(1000, 1000)
    kept = kept.tril().triu(-(window or 1000)) if causal else kept
    workload = Workload("bf16", 2, 1000, 3, 3, 64, 64, causal, window)
    assert math.isclose(workload.flops("forward"), 4 * 2 * 3 * 64 * kept.sum().item(), rel_tol=0.005)
    assert workload.flops("backward") == 2.5 * workload.flops("forward")


def test_a_race_shuffles_turns_and_takes_medians(monkeypatch):
    turns, seconds = [], {"a": iter([1, 9, 2, 3, 2, 1]), "b": iter([1, 5, 5, 70, 6, 4])}
    monkeypatch.setattr(timing, "_wall_seconds", lambda call, _: turns.append(call()) or next(seconds[call()]))
    assert timing.race({"a": lambda: "a", "b": lambda: "b"}, CPU, rounds=5) == {"a": 2, "b": 5}
    assert set(turns[2::2]) == {"a", "b"}


class TestModelDemo:
    @pytest.fixture
    def save_model(self, tmp_path):
        """Writes a random model with a tokenizer of bytes."""
        transformers = pytest.importorskip("transformers")

        def save(kind, **settings):
            torch.manual_seed(0)
            sizes = {"vocab_size": 384, "hidden_size": 32, "num_hidden_layers": 1, "initializer_range": 0.3}
            config = transformers.AutoConfig.for_model(kind, **sizes, **settings)
            transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
            transformers.ByT5Tokenizer().save_pretrained(tmp_path)
            return tmp_path

        return save

    def test_agrees_with_sdpa(self, command, save_model):
        folder = save_model("gpt2", n_head=2, n_positions=64)
        status, report, _ = command("demo", "--model", folder, "--device", "cpu", "--json")
        ours, theirs = report["runs"]
        assert (status, report["backend"], report["tokens"], theirs["attention"]) == (0, "cpu", 40, "sdpa")
        assert 0 < report["logit_difference"] < 1e-4
        assert ours["continuation"] == theirs["continuation"]

    def test_a_wrong_result_fails(self, command, save_model, monkeypatch):
        monkeypatch.setattr("attentile.front.ops.attend", lambda problem, _: (problem.q.contiguous(), None))
        status, out, err = command("demo", "--model", save_model("gpt2", n_head=2, n_positions=64), "--device", "cpu")
        assert (status, "the loss is" in err[-1], "logits differ" in out) == (1, True, True)

    def test_a_model_without_attention_is_refused(self, command, save_model):
        status, _, err = command("demo", "--model", save_model("mamba"), "--device", "cpu")
        assert (status, "attentile did not run" in err[-1]) == (1, True)

    def test_an_empty_folder_gets_one_line(self, command, save_model, tmp_path):
        status, _, (line,) = command("demo", "--model", tmp_path)
        assert (status, "did not load" in line) == (1, True)
