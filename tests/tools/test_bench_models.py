"""`attentile bench models` and `whole`, on a few tiny calls and models."""

import dataclasses
import importlib.util

import pytest
import torch

import attentile
from attentile.tools import timing
from attentile.tools.bench import calls, models, registry, settings, whole

CPU = torch.device("cpu")
OPTIONS = ("--dtype", "fp32", "--rounds", "1", "--json")
KINDS = {
    "plain": calls._call(8, 20, 4, 16, kv_heads=2, causal=True),
    "after a cache": calls._call(8, 5, 4, 16, keys=90, causal=True, trains=False),
    "window": calls._call(8, 40, 4, 16, causal=True, window=7),
    "packed": calls._call(32, 9, 4, 16, packed=True),
    "bias": calls._call(16, 16, 4, 16, bias=True),
    "dropout": calls._call(8, 20, 4, 16, dropout=0.5),
}


@pytest.fixture(autouse=True)
def tiny(monkeypatch):
    monkeypatch.setattr(timing, "_BLOCK_SECONDS", 0.0)


@pytest.fixture
def kinds(monkeypatch):
    monkeypatch.setattr(calls, "MODELS", KINDS)
    monkeypatch.setattr(calls, "TINY", {})


def timed(report):
    return {(x["label"].partition(": ")[2], x["direction"]): x["entries"] for x in report["speed"]["models"]}


@pytest.mark.usefixtures("kinds")
class TestModels:
    def test_both_sides_of_the_adapter_agree_with_float64(self, command):
        status, report, _ = command("bench", "models", "--device", "cpu", *OPTIONS)
        assert (status, len(timed(report))) == (0, 11)
        assert all(x["seconds"] and x["error"] < 1e-5 for entries in timed(report).values() for x in entries)
        assert [x["figures"]["calls"] for x in report["tables"]["models"]] == ["6 of 6", "5 of 5"]

    def test_the_best_peer_is_the_fastest_that_takes_the_call(self, command):
        options = "--device", "cpu", "--backend", "tiled", "--peers", "math,sdpa"
        status, report, _ = command("bench", "models", *options, *OPTIONS)
        assert status == 0
        for (name, _), (ours, best, *peers) in timed(report).items():
            assert ours["seconds"] and bool(best["seconds"]) == (name not in ("window", "packed"))
            assert best["seconds"] == min([x["seconds"] for x in peers if x["seconds"]], default=None)

    def test_a_mask_that_is_ignored_fails_the_run(self, command, monkeypatch):
        sdpa = attentile.scaled_dot_product_attention
        monkeypatch.setattr(
            attentile, "scaled_dot_product_attention", lambda q, k, v, _, *x, **y: sdpa(q, k, v, None, *x, **y)
        )
        status, report, _ = command("bench", "models", "--device", "cpu", "--pass", "forward", *OPTIONS)
        assert status == 1 and len(report["failures"]) == 4

    def test_compiling_reaches_both_passes_of_every_call(self):
        chosen = dataclasses.replace(settings.defaults("cpu", 1), dtypes=("fp32",), backend="tiled")
        with attentile.explain() as report:
            [job() for step in registry.steps("models", chosen, CPU) for job in step.threads]
        assert str(report).count("x backward") == 5

    @pytest.mark.gpu
    def test_on_a_gpu_each_call_has_a_peer_in_each_mode(self, command):
        status, report, _ = command("bench", "models", "--device", "cuda", "--rounds", "1", "--json")
        assert (status, len(timed(report))) == (0, 16), "\n".join(report["failures"])
        assert all(
            ours["seconds"] and best["name"] == models.BEST and best["seconds"]
            for ours, best, *_ in timed(report).values()
        )


def test_every_call_scales_down_and_keeps_its_kind():
    assert len(calls.MODELS) == 38
    for call in calls.MODELS.values():
        x, small = call.workload, call.scaled_down("fp32").drawn()
        assert 0 < small.flops("forward") < 4e9 and small.heads // small.kv_heads == x.heads // x.kv_heads
        assert (small.dim, small.causal, small.bias, len(small.documents) > 1) == (x.dim, x.causal, x.bias, call.packed)


@pytest.mark.skipif(importlib.util.find_spec("transformers") is None, reason="needs transformers")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("wrong", [False, True])
def test_whole_models_fail_only_on_other_results(command, monkeypatch, device, wrong):
    sizes = {"num_hidden_layers": 4, "hidden_size": 256, "intermediate_size": 64, "num_attention_heads": 4}
    monkeypatch.setattr(whole, "_CONFIGS", dict.fromkeys(("llama", "bert", "vit"), sizes | {"vocab_size": 400}))
    monkeypatch.setattr(whole, "_NEW_TOKENS", 2)
    jobs = {name: job._replace(batch=2, length=job.length and 12, dtype="fp32") for name, job in whole.JOBS.items()}
    monkeypatch.setattr(whole, "JOBS", dict([*jobs.items()][1 : 2 if wrong else None : 2]))
    if wrong:
        monkeypatch.setattr("attentile.front.ops.attend", lambda problem, _: (problem.q.contiguous(), None))
    status, report, _ = command("bench", "whole", "--device", device, *OPTIONS)
    *rows, mean, worst = (x["figures"]["attentile's speed-up"] for x in report["tables"]["whole"])
    assert status == wrong and worst == min(rows) and worst <= mean * 1.0001
