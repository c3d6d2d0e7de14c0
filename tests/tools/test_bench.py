"""The bench as a tool for other people's kernels: their functions, shapes, saved runs, and the newer suites."""

import dataclasses
import json
import sys
import types

import pytest
import torch
from harness import intercept
from tools_support import TINY

from attentile.tools import bench, contenders, parse, timing
from attentile.tools.bench import bounds, registry, settings, variants
from attentile.tools.plan.presets import PRESETS
from attentile.tools.reference import Reference, WrongResult
from attentile.tools.reference import attention as naive
from attentile.tools.workload import Workload

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
SHAPE = ["--device", "cpu", "--dtype", "fp32", "--rounds", "1", "--shape", "2,48,4,16"]
KERNELS = """
import torch

def right(q, k, v, causal=False):
    print("noise")
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal).transpose(1, 2), None

def never_causal(q, k, v, causal=False):
    return right(q, k, v)

def no_gradient(q, k, v, causal=False):
    return right(q, k, v, causal)[0].detach()

def transposed(q, k, v, causal=False):
    return right(q, k, v, causal)[0].transpose(1, 2)

def returns_its_input(q, k, v, causal=False):
    return v
"""


@pytest.fixture(autouse=True)
def short_blocks(monkeypatch):
    monkeypatch.setattr(timing, "_BLOCK_SECONDS", 0.0)


@pytest.fixture
def kernels(tmp_path, monkeypatch):
    (tmp_path / "my_kernels.py").write_text(KERNELS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("my_kernels", None)


def timed(report, suite="grid"):
    return [[x["name"] for x in cell["entries"] if x["seconds"]] for cell in report["speed"][suite]]


@pytest.mark.parametrize(
    "options",
    [
        ["my_kernels:right"],
        ["./my_kernels.py:right"],
        ["torch.nn.functional:scaled_dot_product_attention", "--layout", "bhld"],
    ],
)
def test_a_users_function_races(command, kernels, options):
    status, report, _ = command("bench", *SHAPE, "--kernel", *options, "--json")
    assert (status, timed(report)) == (0, [["attentile", options[0], "sdpa"]] * 4)


@pytest.mark.parametrize(
    ("name", "cause", "good"),
    [
        ("never_causal", "wrong result", 2),
        ("no_gradient", "--pass forward", 2),
        ("transposed", "not (2, 48, 4, 16)", 0),
        ("returns_its_input", "wrong result", 0),
    ],
)
def test_a_faulty_function_is_not_timed_and_harms_no_other(command, kernels, name, cause, good):
    status, report, err = command("bench", *SHAPE, "--kernel", f"my_kernels:{name}", "--json")
    assert (status, any(cause in line for line in err)) == (1, True)
    assert sorted(map(len, timed(report))) == [2] * (4 - good) + [3] * good


def test_flash_attn_races_if_it_is_installed(command, monkeypatch):
    arguments = "bench", *SHAPE, "--pass", "forward", "--peers", "flash-attn", "--json"
    monkeypatch.setitem(sys.modules, "flash_attn", None)
    assert timed(command(*arguments)[1]) == [["attentile"]] * 2
    monkeypatch.setitem(sys.modules, "flash_attn", module := types.ModuleType("flash_attn"))
    module.flash_attn_func = contenders.attentile.attention
    assert timed(command(*arguments)[1]) == [["attentile", "flash-attn"]] * 2


def test_shapes_take_pairs():
    report = bench.run(
        shapes=["(1, 40/7, 4/2, 16/8)"], dtypes="float32", passes="forward+backward", rounds=1, device="cpu"
    )
    (cell,) = report.speed["grid"]
    assert (cell.workload, report.failures) == (Workload("fp32", 1, 40, 4, 2, 16, 8, False, keys=7), [])


def test_lists_of_lengths_as_people_type_them():
    typed = ["128,256", "16,384", "33,000", "1,024,4K", "131,072"]
    assert parse.counts("--lengths", typed, 1 << 20) == (128, 256, 16384, 33000, 1024, 4096, 131072)


def test_yardsticks_and_the_peak(command):
    status, report, _ = command("bench", "yardsticks", "peak", *TINY, "--lengths", "80", "--mask", "full", "--json")
    assert (status, timed(report, "peak")) == (0, [["attentile", "FMA peak"]])
    product, norm = (cell["entries"][0] for cell in report["speed"]["yardsticks"])
    assert product["tflops"] * product["seconds"] == pytest.approx(2 * 80**3 / 1e12)
    assert norm["gbps"] * norm["seconds"] == pytest.approx(2 * 640 * 4096 * 4 / 1e9)


def test_the_deterministic_suite_notices_changing_bits(command, monkeypatch):
    arguments = "bench", "deterministic", *SHAPE, "--mask", "causal", "--json"
    status, report, _ = command(*arguments)
    assert (status, timed(report, "deterministic")) == (0, [["deterministic", "attentile"]])

    def noisy(run, problem):
        return [x if problem.d_out is None else x + 1e-6 * torch.rand(()) for x in run(problem)]

    intercept(monkeypatch, "cpu", noisy)
    assert command(*arguments)[2][-1].endswith("runs differ")


def test_the_gpu_has_the_shapes_off_the_grid_and_the_variants():
    defaults = settings.defaults("cuda", 16)
    labels = {x.label for x in registry.steps("offgrid", defaults, CUDA) if x.label.endswith("full")}
    shapes = "4, 4096, 32/8, 128", "4, 4096, 64/8, 128", "4, 4096, 21, 96", "4, 4096, 10, 192/128"
    assert labels == {
        f"bf16 ({x}) full" for x in (*shapes, "5, 3000, 16, 128", "1, 33000, 16, 128", "4, 4096/77, 16, 128")
    }
    *races, long = (x.label.replace("bf16 (2, 8192, 16, 128) ", "") for x in registry.steps("variants", defaults, CUDA))
    functions = "causal", "window 1024", "6 documents", "causal, softcap 30"
    assert races == [*(f"functions, {x}" for x in functions), "causal, causal", "bias, full, bias"]
    assert long.startswith("bf16 (1, 1048576, 8, 128) 2")


@pytest.mark.parametrize("variant", [{"window": 9}, {"documents": (5, 30, 13)}, {"softcap": 2.0}, {"bias": True}])
def test_the_reference_knows_each_variant(variant):
    plain = Workload("fp32", 2, 48, 4, 2, 16, 16, causal=True)
    workload = dataclasses.replace(plain, **variant, causal="bias" not in variant)
    inputs, tiled = workload.inputs(CPU), dataclasses.replace(settings.defaults("cpu", 1), backend="tiled")
    results = variants._ours(workload, tiled, CPU).prepare("forward+backward", inputs)()
    results = dict(zip(("out", "dq", "dk", "dv"), results, strict=True))
    assert Reference(workload, inputs, gradients=True).check(results) < 1e-5
    with pytest.raises(WrongResult):
        Reference(dataclasses.replace(plain, causal=workload.causal), inputs, gradients=True).check(results)


def test_the_last_rows_are_checked_along_with_those_before_them():
    workload = Workload("bf16", 1, 66, 1, 1, 16, 16, causal=False)
    inputs = workload.inputs(CPU)
    reference, out = Reference(workload, inputs, gradients=False), naive(*inputs[:3], causal=False)
    last = torch.arange(66).view(1, 66, 1, 1) == 65
    assert reference.check({"out": out * (1 + 0.06 * last)}) < 0.02  # as rounding may leave one small row
    with pytest.raises(WrongResult):
        reference.check({"out": out * ~last})


def test_long_documents_are_checked_one_by_one():
    chosen = dataclasses.replace(settings.defaults("cpu", 1), backend="tiled", rounds=1)
    rows = list(variants._long_documents(variants._long("fp32", 200, mean=40), chosen, CPU))
    assert [0 < row.figures["error"] < 1e-5 for row in rows] == [True, True]


@pytest.mark.parametrize(("seconds", "failure"), [(1.0, None), (1e-12, "faster than its bound")])
def test_a_speed_above_its_bound_fails(monkeypatch, seconds, failure):
    pytest.importorskip("transformers")
    monkeypatch.setattr(timing, "fastest", lambda *_: seconds)
    sizes = {"num_hidden_layers": 1, "hidden_size": 128, "intermediate_size": 32, "vocab_size": 64}
    rows = bounds.measure("small", PRESETS["mistral-7b"] | sizes, "h100", 16, 1, CPU)
    assert [x.failure for x in rows] == [failure] * 3


class TestSavedRuns:
    @pytest.fixture
    def saved(self, command, tmp_path):
        command("bench", *SHAPE, "--pass", "forward", "--save", tmp_path / "old.json")
        return tmp_path / "old.json"

    def test_a_saved_run_loads_as_it_was(self, command, saved):
        assert command("bench", "--load", saved, "--json")[1] == json.loads(saved.read_text())

    def test_a_comparison_matches_cells_and_says_what_differs(self, command, saved, tmp_path):
        run = json.loads(saved.read_text())
        del run["speed"]["grid"][0]
        run["speed"]["grid"][0]["entries"][0]["seconds"] /= 2
        run["machine"]["gpu"], run["a later field"] = "NVIDIA H200", 1
        (tmp_path / "new.json").write_text(json.dumps(run, indent=1), encoding="utf-16", newline="\r\n")
        status, comparison, _ = command("bench", "--compare", saved, tmp_path / "new.json", "--json")
        assert (status, comparison["speed_ups"]) == (0, pytest.approx({"attentile": 2, "sdpa": 1}))
        assert comparison["notes"] == [
            "The runs are from different hardware.",
            "2 measurements are only in the old run.",
        ]

    def test_a_damaged_run_gets_one_line(self, refusal, saved, tmp_path):
        text = saved.read_text()
        for damaged, cause in [
            (text[:200], "is not JSON"),
            (text.replace('"format": 1', '"format": 2'), "format 2"),
            (text.replace('"command": "bench"', '"command": "plan"'), "not a run"),
            (text.replace('"label"', '"name"'), "lacks the field 'label'"),
            (text.replace('"seconds": ', '"seconds": "fast", "x": '), "seconds must be float"),
            (text.replace('"label": "', '"label": "other '), "no measurement in common"),
        ]:
            (tmp_path / "new.json").write_text(damaged)
            assert cause in refusal("bench", "--compare", saved, tmp_path / "new.json")
