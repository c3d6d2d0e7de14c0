"""Inputs whose answer is known without the oracle. Most broke another attention library, as the link reports."""

import math

import oracle
import pytest
import torch
from harness import ALL_TARGETS, forward_only, on
from oracle import Case


@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
def test_no_keys(target, causal):
    """https://github.com/Dao-AILab/flash-attention/pull/2470"""
    out, lse, dq, dk, _ = target.run(target.dense(4, 0, heads=8, kv_heads=8, dim=128, causal=causal))
    assert out.shape == (2, 4, 8, 128) and not out.any() and (lse == -math.inf).all()
    assert not dq.any() and dk.shape == (2, 0, 8, 128)


@on(*ALL_TARGETS)
def test_sequences_of_one_key(target):
    """https://github.com/Dao-AILab/flash-attention/issues/443"""
    case = target.packed([76, 34, 146], [1, 1, 1], heads=1, kv_heads=1, dim=32, causal=True)
    case.q, case.k, case.v, case.d_out, case.d_lse = 3 * case.q, 3 * case.k, 3 * case.v, case.d_out.fill_(1), None
    _, _, dq, dk, dv = target.run(case)
    assert dq.abs().max() < 1e-4 and dk.abs().max() < 1e-4
    torch.testing.assert_close(dv, torch.ones_like(dv))


def test_first_key_block_wholly_masked(target):
    """https://github.com/pytorch/pytorch/issues/127055"""
    ones = torch.ones(1, 600, 1, 2, dtype=target.dtype, device=target.device)
    torch.testing.assert_close(target.run(Case(ones, ones, ones, window=(9, 0))).out, ones)


def test_rows_that_see_no_key(target):
    """https://github.com/flashinfer-ai/flashinfer/issues/4452"""
    case = forward_only(target.dense(34, 1, causal=True))
    case.q.zero_(), case.k.zero_(), case.v.fill_(1)
    out, lse, *_ = target.run(case)
    assert not out[:, :33].any() and (lse[..., :33] == -math.inf).all()
    assert (out[:, 33] == 1).all() and lse[..., 33].abs().max() < 1e-6


def test_a_window_counts_keys_before_the_query(target):
    """https://github.com/huggingface/transformers/issues/39408"""
    case = forward_only(target.dense(8, causal=True, window=(3, 0)))
    case.q.zero_()
    case.v[:] = torch.arange(8)[:, None, None]
    out = target.run(case).out
    torch.testing.assert_close(out[0, :, 0, 0], out.new_tensor([0, 0.5, 1, 1.5, 2.5, 3.5, 4.5, 5.5]))


def test_one_key_head_expanded(target):
    """https://github.com/pytorch/pytorch/issues/191937"""
    case = target.dense(65, heads=8, kv_heads=8, dim=256 if target.backend == "warp" else 512, causal=True)
    case.k, case.v = (x[:, :, :1].expand_as(x) for x in (case.k, case.v))
    target.check(case)


@pytest.mark.parametrize("loss", ["out", "lse"])
def test_a_loss_that_sums(target, loss):
    """Its gradient has all strides zero: https://github.com/pytorch/pytorch/issues/134001

    One on the LSE alone must not vanish: https://github.com/Dao-AILab/flash-attention/issues/1817
    """
    case = target.dense(128, kv_heads=4)
    leaves = [x.clone().requires_grad_() for x in (case.q, case.k, case.v)]
    out, lse = target.call(case, *leaves)
    (out if loss == "out" else lse).sum().backward()
    case.d_out, case.d_lse = (torch.ones_like(out), None) if loss == "out" else (None, torch.ones_like(lse))
    oracle.check(oracle.Results(out, lse, *(x.grad for x in leaves)), case)
    assert leaves[0].grad.any() and (loss == "out" or not leaves[2].grad.any())
