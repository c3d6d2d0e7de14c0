"""Architectures that each use transformers' attention interface in a way of their own, held to eager attention."""

import functools
import sys

import pytest
import torch
from transformers_models import IDS, LENGTH, PADDINGS, assert_same, build, on_cpu, pair, transformers

import attentile
from attentile.compat.transformers import attending

sweep_checks = pytest.importorskip("sweep_checks")
sweep_models = pytest.importorskip("sweep_models")

pytestmark = [on_cpu, pytest.mark.usefixtures("target")]


@functools.cache
def subject(name):
    if name not in sweep_models.names():
        pytest.skip(f"transformers {transformers.__version__} has no {name}")
    return sweep_checks.Subject(name)


def assert_equal(name, *checks, verdicts=(sweep_checks.EQUAL,)):
    for check in checks:
        verdict, reason = subject(name).judge(sweep_checks.CHECKS[check])
        assert verdict in verdicts, f"{check}: {reason}"


def test_generate_batch_keeps_a_window_that_only_the_mask_has():
    assert subject("phimoe").config.sliding_window == 4
    assert_equal("phimoe", "generate_batch")


@pytest.mark.parametrize("kind", ["diffllama", "gpt_oss"])
def test_generate_batch_with_a_layer_that_reshapes_its_cached_values_or_has_sinks(kind):
    if transformers.__version__.startswith("5.17"):
        pytest.skip("this release's layers never see their cached values")
    assert_equal(kind, "generate_batch")


def test_a_stray_is_causal_in_a_model_that_has_only_eager_attention():
    assert_equal("bridgetower", "whole")


def test_a_layer_without_a_mask_follows_its_flag_where_sdpa_does():
    layer, x = pair("llama")[0].model.layers[0].self_attn, torch.randn(1, LENGTH, 32)
    angles = pair("llama")[0].model.rotary_emb(x, torch.arange(LENGTH)[None])
    causal = torch.ones(1, 1, LENGTH, LENGTH).tril().log()
    assert_same(layer(x, angles, None)[0], pair("llama")[1].model.layers[0].self_attn(x, angles, causal)[0])


class TestModelsThatChooseTheirKeys:
    SLOW = "hy_v4 axk2 dots3_note glm_moe_dsa glm5_next hy_v4_vl mistral_large4 qwen4 qwen4_exp qwen4_moe minimax_m3_vl"

    @pytest.mark.parametrize(
        "name", ["deepseek_v32", "minimax_m3_vl_text", *(pytest.param(x, marks=pytest.mark.slow) for x in SLOW.split())]
    )
    def test_they_equal_eager_attention(self, name):
        older = not hasattr(transformers.masking_utils, "build_attention_mask_from_topk")
        if older and name in ("glm5_next", "qwen4_exp"):
            pytest.skip(f"in transformers {transformers.__version__}, its layers make a mask of their lists")
        assert_equal(name, "whole", "right padding", "backward")
        # The older MiniMax-M3 may choose only blocks of left padding. Eager attention then averages over masked keys.
        verdicts = sweep_checks.EQUAL, *([sweep_checks.QUALIFIED] if older and name.startswith("minimax") else [])
        assert_equal(name, "left padding", "generate, default cache", "generate, static cache", verdicts=verdicts)
        with attentile.explain() as report:
            sweep_checks.outputs(subject(name).ours, subject(name).inputs)
        assert any("selection" in x.kind.options for x in report.rows)
        if older and not name.startswith("minimax"):  # their indexers are then given the mask, which has the documents
            assert_equal(name, "packed, position_ids", "packed, cu_seq_lens", "packed, backward")
        else:
            assert subject(name).judge(sweep_checks.CHECKS["packed, position_ids"])[0] == sweep_checks.REFUSED

    @pytest.mark.parametrize("name", ["kolibri1_1", pytest.param("deepseek_v4", marks=pytest.mark.slow)])
    def test_those_that_pass_only_a_mask(self, name):
        """Kolibri's indexer reads no cache, yet it looks across documents, and at the padding on the right."""
        if name == "deepseek_v4" and transformers.__version__.startswith("5.17"):
            pytest.skip("in this release it is refused, since its layers widen only a mask that is a tensor")
        assert_equal(name, "whole", "left padding", "backward", "generate, default cache")
        assert_equal(name, "packed, position_ids", "packed, cu_seq_lens", verdicts=[sweep_checks.REFUSED])

    def test_lists_are_never_handed_to_pytorch(self, monkeypatch):
        monkeypatch.setattr(attending, "has_lead", lambda query: False)
        monkeypatch.setattr(attending, "pytorch_leads", lambda *arguments: True)
        x, indices = torch.randn(1, 2, 3, 16), torch.tensor([[[2], [0], [1]]])
        out = attending.attend(torch.nn.Module(), x, x, x, None, indices=indices)[0]
        assert_same(out, x[:, :, [2, 0, 1]].transpose(1, 2))

    def test_the_mask_is_honoured_beside_the_lists(self):
        attentile.compat.transformers.register()
        attend, x = transformers.AttentionInterface()["attentile"], torch.randn(1, 2, 3, 16)
        indices, last = torch.tensor([[[0, 2], [2, -1], [1, 2]]]), torch.tensor([False, False, True]).view(1, 1, 1, 3)
        for mask in (last, last.float().log()):
            assert_same(
                attend(torch.nn.Module(), x, x, x, mask, indices=indices)[0], x[:, None, :, 2].expand(1, 3, 2, 16)
            )
        with pytest.raises(NotImplementedError, match="block_indices from a layer"):
            attend(torch.nn.Module(), x, x, x, None, block_indices=indices[None])


class TestKeywords:
    @pytest.mark.parametrize("name", ["llava_onevision1_5", "lfm3_vl", "aya_vision"])
    def test_those_that_a_layer_only_passes_on(self, name):
        assert_equal(name, "image")

    def test_sinks_for_each_query(self):
        assert_equal("inkling2", "left padding", "backward", "generate, default cache")

    def test_one_that_the_layer_names_is_refused(self):
        ALL_ATTENTION_FUNCTIONS = transformers.AttentionInterface()

        class Layer(torch.nn.Module):
            def forward(self, x):
                return ALL_ATTENTION_FUNCTIONS["attentile"](self, x, x, x, None, temperature=2.0)

        attentile.compat.transformers.register()
        with pytest.raises(NotImplementedError, match="temperature"):
            Layer()(torch.randn(1, 2, 4, 16))

    def test_one_that_eager_attention_takes_is_refused(self, monkeypatch):
        def eager_attention_forward(module, query, key, value, attention_mask, temperature=1.0, **kwargs): ...

        model = build("llama")
        layer = model.model.layers[0].self_attn
        monkeypatch.setattr(sys.modules[type(layer).__module__], "eager_attention_forward", eager_attention_forward)
        layer.__class__ = type("Tempered", (type(layer),), {})
        assert_same(model(IDS, colour=2.0).logits, pair("llama")[0](IDS).logits)
        with pytest.raises(NotImplementedError, match="temperature"):
            model(IDS, temperature=2.0)


class TestModelsThatComputeOnTheMask:
    @pytest.mark.parametrize("name", ["doge", "lasr_ctc", "t5gemma2"])
    def test_they_run(self, name):
        assert_equal(name, "right padding", "backward")

    def test_with_documents_and_a_cache(self):
        assert_equal("doge", "packed, position_ids", "packed, cu_seq_lens", "generate, static cache")

    @staticmethod
    def masks():
        models = pair("mistral")
        embeddings = models[0].get_input_embeddings()(IDS)
        make = transformers.masking_utils.create_sliding_window_causal_mask
        return models, [make(x.config, embeddings, PADDINGS["right"], None) for x in models]

    @pytest.mark.parametrize(
        "compute",
        [
            lambda x: x + 0,
            lambda x: x == 0,
            lambda x: x.to(torch.bool),
            lambda x: x[1, 0],
            lambda x: x[:, :, -3:].clone(),
            lambda x: torch.cat([x, x], -1),
            lambda x: torch.ones(LENGTH) + x,
        ],
    )
    def test_they_get_eagers_mask(self, compute):
        assert torch.equal(*map(compute, self.masks()[1]))

    @pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
    def test_what_they_write_into_it_holds(self, mode):
        with mode():
            models, masks = self.masks()
            for mask in masks:
                mask[:, 0].narrow(2, 0, 3).zero_()  # every query sees the first three keys
            assert_same(*(model(IDS, attention_mask=mask).logits for model, mask in zip(models, masks, strict=True)))


class TestLoading:
    @pytest.mark.parametrize("name", ["gpt_neo", "bloom", "openai-gpt"])
    def test_a_model_that_would_never_call_attentile_is_refused(self, name, tmp_path):
        eager = subject(name).eager
        eager.save_pretrained(tmp_path)
        with pytest.raises(NotImplementedError, match="attention code of its own"):
            type(eager).from_pretrained(tmp_path, attn_implementation="attentile")
        with pytest.raises(NotImplementedError, match="attention code of its own"):
            eager.set_attn_implementation("attentile")
        assert eager.config._attn_implementation == "eager"

    def test_a_model_with_some_layers_of_its_own_runs(self):
        assert_equal("sam", "whole")

    def test_switching_reaches_every_stack(self):
        model = build("t5", "eager")
        model.set_attn_implementation("attentile")
        assert {x.config._attn_implementation for x in (model, model.encoder, model.decoder)} == {"attentile"}
