"""The kernels on a model of a GPU, which CI can run. Each case takes another way through them."""

import dataclasses
import functools

import gpu_model
import pytest
from harness import BF16, Target, assert_identical, forward_only, on
from paged_harness import paged

import attentile
from attentile.front import faults
from attentile.kernels.cuda import source

pytestmark = pytest.mark.slow
MODEL = Target("hopper", "cpu", BF16, dim=128)
ONE_HEAD = {"batch": 1, "heads": 1, "kv_heads": 1}


@on(MODEL)
def test_packed_sequences_forward_and_backward(target):
    case = target.packed([150, 0, 260, 40], [300, 9, 260, 0], tail=5, heads=2, kv_heads=1, causal=True)
    target.check(case)
    assert_identical(target.check(case, deterministic=True), target.run(case, deterministic=True))


@on(dataclasses.replace(MODEL, dim=256, cuts=3))
def test_chunks_beside_decodes_that_share_a_prefix(target):
    call = paged(target, [1, 2, 1, 40], [200, 150, 170, 400], shared=144, heads=2, kv_heads=1)
    call.check(functools.partial(attentile.attention_paged, shared_prefixes=True), causal=True)


@on(dataclasses.replace(MODEL, dim=256))
def test_a_backward_of_two_kernels(target):
    target.check(target.dense(150, 300, batch=1, heads=2, kv_heads=1, causal=True))


@on(dataclasses.replace(MODEL, dim=320))
def test_wide_heads(target):
    target.check(target.dense(70, 100, **ONE_HEAD, causal=True))


@on(MODEL)
def test_latent_fp8_pages(target):
    call = paged(target, [2, 0, 5], [300, 64, 65], 5, fp8=True, latent=True, heads=16, kv_heads=1, dim=576, dim_v=512)
    call.check(k_scale=0.1, v_scale=0.1, causal=True)


@on(MODEL)
def test_a_cache_that_grows_under_three_layers(target):
    """One plan serves every length, and a length that comes again is kept."""
    for length in (300, 301, 302, 301, 400):
        for layer in range(3):
            target.check(forward_only(target.dense(1, length, seed=layer)))


@on(MODEL)
@pytest.mark.parametrize(
    ("line", "fault", "symptom"),
    [
        (
            "mma_wait<1>(), pin(s);\n    release_keys(walk.last());",
            "release_keys(walk.last()), mma_wait<1>();",
            r"[1-9]\d* NaN",
        ),
        ("v.release();\n    keep_weights(s, idle);", "v.advance(), keep_weights(s, idle);", "a deadlock"),
    ],
    ids=["an early release", "no release"],
)
def test_the_model_shows_a_fault(target, monkeypatch, line, fault, symptom):
    text = source.text
    monkeypatch.setattr(source, "text", lambda *arguments: text(*arguments).replace(line, fault))
    monkeypatch.setattr(gpu_model, "_library", functools.cache(gpu_model._library.__wrapped__))
    with pytest.raises(AssertionError, match=symptom):
        target.check(forward_only(target.dense(128, 2000, **ONE_HEAD)))


@on(dataclasses.replace(MODEL, dim=256, cuts=3))
def test_the_merge_leaves_the_rows_of_a_bad_sequence_spoilt(target):
    call = paged(target, 40, [400, 400], heads=2, kv_heads=1)
    call.table[1, 3] = 10**6
    out = call.run().out.view(2, -1)
    assert out[0].isfinite().all() and out[1].isnan().all()
    with pytest.raises(ValueError, match="outside the pool for sequence 1"):
        faults.raise_reported()
