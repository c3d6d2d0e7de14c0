"""On a card where we have no measured lead, the adapters leave plain calls to PyTorch's fused kernels."""

import pytest
import torch
from harness import finish, python, record_problems
from transformers_models import build

import attentile
from attentile.compat import _handover
from attentile.compat.transformers import attending
from attentile.front.backends import warp
from attentile.jit import nvrtc
from attentile.kernels.warp import Card

PYTORCHS = torch.nn.functional.scaled_dot_product_attention


@pytest.fixture
def on_card(monkeypatch):
    def pretend(*capability):
        monkeypatch.setattr(warp, "card", lambda device: Card(capability, 0))
        _handover._card_has_lead.cache_clear()

    yield pretend
    _handover._card_has_lead.cache_clear()


def test_which_cards_have_a_lead(on_card, monkeypatch):
    monkeypatch.setattr(nvrtc, "unavailable", lambda: None)

    def leads(*capability, wide=False):
        on_card(*capability)
        return [_handover._card_has_lead(torch.device("cuda"), x, wide) for x in (torch.float16, torch.float32)]

    assert all(leads(8, 0) + leads(8, 9) + leads(9, 0) + leads(12, 0))
    assert leads(7, 5) == [True, False] and not any(leads(7, 0) + leads(10, 0))
    assert leads(9, 0, wide=True) == [True, False] and not any(leads(8, 0, wide=True))
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert not any(leads(9, 4))


@pytest.mark.gpu
def test_sdpa_hands_over_plain_calls_alone(on_card, monkeypatch):
    on_card(10, 0)
    seen, (q, k, v) = record_problems(monkeypatch), torch.randn(3, 2, 4, 40, 64, device="cuda", dtype=torch.float16)
    expected = PYTORCHS(q, k, v, is_causal=True)
    assert torch.equal(attentile.scaled_dot_product_attention(q, k, v, is_causal=True), expected)
    compiled = torch.compile(attentile.scaled_dot_product_attention, fullgraph=True, backend="eager")
    assert torch.equal(compiled(q, k, v, is_causal=True), expected)
    with attentile.compat.sdpa.activate():
        assert torch.equal(PYTORCHS(q, k, v, is_causal=True), expected) and not seen
        PYTORCHS(q, k, v, q[0, :, :, :40] > 0)
        PYTORCHS(q.double(), k.double(), v.double())  # no fused kernel takes it
    assert len(seen) == 2


@pytest.mark.slow
def test_a_fresh_process_compiles_the_question_to_pytorch():
    """Other tests import the module of PyTorch's that lets it be compiled."""
    script = """
        import torch
        from attentile.compat import _handover

        _handover.has_lead = lambda x: False
        ask = lambda x: x + _handover.pytorch_leads(x, x, x, 0.0, False, False)
        print(torch.compile(ask, fullgraph=True, backend="eager", dynamic=True)(torch.zeros(2, 3, 4, 8)).sum().item())
    """
    assert finish(python(script)) == "0.0"


@pytest.mark.gpu
def test_wide_heads_in_float32_are_handed_over(monkeypatch):
    """As in a VAE. A layer's width is not its heads'."""
    seen, (q, k, v) = record_problems(monkeypatch), torch.randn(3, 2, 1, 40, 512, device="cuda")
    expected, layer = PYTORCHS(q, k, v), torch.nn.MultiheadAttention(512, 8, batch_first=True).cuda().eval()
    compiled = torch.compile(attentile.scaled_dot_product_attention, fullgraph=True, backend="eager", dynamic=True)
    assert torch.equal(compiled(q, k, v), expected)
    with attentile.compat.sdpa.activate(), torch.no_grad():
        assert torch.equal(PYTORCHS(q, k, v), expected) and not seen
        layer(*[q[:, 0]] * 3, need_weights=False)
    assert seen


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_transformers_hands_over_plain_layers_alone(on_card, monkeypatch, device):
    on_card(10, 0)
    if device == "cpu":  # as on a card whose fused kernel takes no grouped heads
        monkeypatch.setattr(attending, "has_lead", lambda x: False)
        monkeypatch.setattr(attending, "pytorch_leads", lambda *call: not call[-1])
    ours, eager = (build("llama", x).to(device).eval() for x in ("attentile", "eager"))
    ids, seen = torch.arange(1, 25, device=device).view(2, 12), record_problems(monkeypatch)

    def logits(model, **inputs):
        first = model(ids[:, :8], use_cache=True, **inputs)
        return first.logits, model(ids[:, 8:9], past_key_values=first.past_key_values).logits

    with torch.no_grad():
        torch.testing.assert_close(logits(ours), logits(eager), rtol=1e-4, atol=1e-4)
        assert not seen
        cache = ours(ids[:, :8], use_cache=True).past_key_values
        # SDPA's causal mask starts from the first key, so it cannot serve several tokens after a cache.
        later = ours(ids[:, 8:], past_key_values=cache).logits
        torch.testing.assert_close(later, eager(ids).logits[:, 8:], rtol=1e-4, atol=1e-4)
    assert seen
