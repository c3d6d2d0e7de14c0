"""The transformers adapter on small random models: it gives eager attention's results, or it raises."""

import harness
import pytest
import torch
from transformers_models import (
    DECODERS,
    ENCODERS,
    IDS,
    LENGTH,
    PADDINGS,
    TRANSLATORS,
    assert_like_eager,
    assert_same,
    build,
    generate,
    on_cpu,
    pair,
    step,
    transformers,
)

import attentile
from attentile.front import batches

pytestmark = [on_cpu, pytest.mark.usefixtures("target")]

DOCUMENTS = [(7, 1, 12), (20,), (11, 9)]
POSITIONS = torch.stack([torch.cat([torch.arange(x) for x in row]) for row in DOCUMENTS])
OFFSETS = torch.tensor([0, *(x for row in DOCUMENTS for x in row)]).cumsum(0).int()
PACKINGS = {
    "positions": {"position_ids": POSITIONS, "use_cache": False},
    "positions and a cache": {"position_ids": POSITIONS, "use_cache": True},
    "positions and a mask": {"position_ids": POSITIONS, "attention_mask": PADDINGS["none"]},
    "cu_seq_lens": {"cu_seq_lens_q": OFFSETS, "cu_seq_lens_k": OFFSETS.clone(), "max_length_q": 20},
    "seq_idx": {"seq_idx": (POSITIONS == 0).cumsum(1).int()},
}


@pytest.fixture
def problems(monkeypatch):
    """Each Problem that the adapter builds."""
    return harness.record_problems(monkeypatch)


def one_by_one(model, real=PADDINGS["none"]):
    """The logits of each document alone."""
    documents = IDS.flatten().tensor_split(OFFSETS[1:-1].tolist())
    return torch.cat([model(ids[None]).logits[0] for ids in documents]).view(*IDS.shape, -1)[real.bool()]


class TestOutputsAndGradients:
    @pytest.mark.parametrize("padding", ["none", "left", "right"])
    @pytest.mark.parametrize("kind", [*DECODERS, *ENCODERS])
    def test_one_stack(self, kind, padding):
        real = PADDINGS[padding]
        assert_like_eager(kind, step, real, input_ids=IDS, attention_mask=real)

    @pytest.mark.parametrize("kind", ["mistral", "bert"])
    def test_gaps_in_the_padding_mask(self, kind):
        assert_like_eager(kind, step, PADDINGS["gaps"], input_ids=IDS, attention_mask=PADDINGS["gaps"])

    @pytest.mark.parametrize(("kind", "padding"), [("llama", "right"), ("bert", "right"), ("bert", "left")])
    def test_padding_that_sees_a_token_has_its_output_too(self, kind, padding):
        assert_like_eager(kind, step, input_ids=IDS, attention_mask=PADDINGS[padding])

    @pytest.mark.parametrize(("source", "to"), [("none", "none"), ("right", "left"), ("left", "right")])
    @pytest.mark.parametrize("length", [14, LENGTH])  # equal lengths make cross attention look like self attention
    @pytest.mark.parametrize("kind", TRANSLATORS)
    def test_two_stacks(self, kind, length, source, to):
        real = PADDINGS[to][:, :length]
        decoder = {"decoder_input_ids": IDS.flip(0)[:, :length], "decoder_attention_mask": real}
        assert_like_eager(kind, step, real, input_ids=IDS, attention_mask=PADDINGS[source], **decoder)

    @pytest.mark.parametrize("padding", ["none", "left"])
    def test_whisper(self, padding):
        sound, real = torch.randn(3, 8, 2 * LENGTH, generator=torch.Generator().manual_seed(0)), PADDINGS[padding]
        decoder = {"decoder_input_ids": IDS, "decoder_attention_mask": real}
        assert_like_eager("whisper", step, real, input_features=sound, **decoder)

    def test_vit(self):
        assert_like_eager("vit", step, pixel_values=torch.randn(2, 3, 16, 16, generator=torch.manual_seed(0)))

    @pytest.mark.parametrize("boolean", [False, True])
    def test_a_ready_made_mask(self, boolean):
        kept = (torch.rand(3, 1, LENGTH, LENGTH, generator=torch.manual_seed(0)) < 0.5) | torch.eye(LENGTH).bool()
        added = torch.where(kept, 0.0, torch.finfo(torch.float32).min)
        ours, eager = pair("llama")
        expected = step(eager, input_ids=IDS, attention_mask=added)
        assert_same(step(ours, input_ids=IDS, attention_mask=kept if boolean else added), expected)

    @pytest.mark.parametrize("traceable", [True, False])
    def test_a_models_own_mask_function(self, traceable):
        """A prefix that all see, on left padding."""

        def prefix(b, h, i, j):
            return j < 15 if traceable else (j < torch.tensor([2, 15])).any()

        def run(model):
            real = PADDINGS["left"]
            embeddings = model.get_input_embeddings()(IDS)
            make = transformers.masking_utils.create_causal_mask
            mask = make(model.config, embeddings, real, None, or_mask_function=prefix)
            return step(model, real, input_ids=IDS, attention_mask=mask)

        assert_like_eager("llama", run)


class TestTraining:
    def test_padding_costs_no_work_and_no_mask(self, problems):
        model, real = build("mistral").train(), PADDINGS["right"] * PADDINGS["left"].flip(0)
        model.gradient_checkpointing_enable()
        inputs = {"input_ids": IDS, "attention_mask": real, "labels": IDS.where(real.bool(), -100), "use_cache": False}
        assert_same(step(model, real, **inputs), step(pair("mistral")[1], real, **inputs))
        assert {x.variant for x in problems} == {None}
        spans = [(x.queries.length, x.keys.start, x.keys.length) for x in problems[0].sequences()]
        assert spans == [(17, 13, 4), (20, 3, 17), (6, 0, 6)]

    @pytest.mark.parametrize("labels", [None, IDS])
    def test_padding_that_a_loss_may_count_has_eagers_output(self, labels):
        inputs = {"input_ids": IDS, "attention_mask": PADDINGS["right"], "labels": labels}
        assert_same(*(step(build("llama", x).train(), **inputs) for x in ("attentile", "eager")))

    def test_dropout_follows_the_mode_and_the_seed(self):
        model = build("llama", attention_dropout=0.5)
        assert_same(model(IDS).logits, pair("llama")[1](IDS).logits)
        first, again, other = (torch.manual_seed(x) and model.train()(IDS).logits for x in (0, 0, 1))
        assert torch.equal(first, again)
        assert not torch.allclose(first, other, atol=0.1)

    def test_torch_func_takes_a_padding_mask(self):
        def gradients(model):
            inputs = {"input_ids": IDS, "attention_mask": PADDINGS["right"]}
            weights = {name: x.detach() for name, x in model.named_parameters()}
            return torch.func.grad(lambda x: torch.func.functional_call(model, x, (), inputs).logits.sin().mean())(
                weights
            )

        assert_like_eager("bert", gradients)

    def test_layers_and_steps_repeat_the_first_ones_call(self, monkeypatch):
        model, checked, banded = build("llama"), [], batches.banded
        monkeypatch.setattr(batches, "banded", lambda *arguments: checked.append(1) or banded(*arguments))
        step(model, input_ids=IDS)
        assert_same(step(model, input_ids=IDS.flip(1)), step(pair("llama")[1], input_ids=IDS.flip(1)))
        assert len(checked) == 1

    def test_switching_a_loaded_model(self, problems):
        model = build("llama", "eager")
        expected = model(IDS).logits
        model.set_attn_implementation("attentile")
        assert_same(model(IDS).logits, expected)
        assert len(problems) == 2


class TestPackedDocuments:
    @pytest.mark.parametrize("packing", PACKINGS)
    @pytest.mark.parametrize("kind", ["llama", "mistral", "gpt_oss"])
    def test_each_is_a_sequence_of_its_own(self, kind, packing, problems):
        ours, eager = pair(kind)
        assert_same(ours(IDS, **PACKINGS[packing]).logits.flatten(0, 1), one_by_one(eager))
        assert all(x.variant is None and x.queries.offsets.tolist() == OFFSETS.tolist() for x in problems)

    @pytest.mark.parametrize("kind", ["llama", "gpt2"])
    def test_gradients(self, kind):
        ours, eager = pair(kind)
        apart = torch.block_diag(*(torch.ones(x, x) for x in OFFSETS.diff().tolist())).tril().log()
        masks = torch.stack([apart[x : x + LENGTH, x : x + LENGTH] for x in range(0, IDS.numel(), LENGTH)])[:, None]
        expected = step(eager, input_ids=IDS, position_ids=POSITIONS, attention_mask=masks)
        assert_same(step(ours, input_ids=IDS, **PACKINGS["positions"]), expected)

    @pytest.mark.parametrize("packing", ["positions", "cu_seq_lens"])
    def test_with_padding(self, packing):
        (ours, eager), real = pair("mistral"), PADDINGS["right"]
        assert_same(ours(IDS, attention_mask=real, **PACKINGS[packing]).logits[real.bool()], one_by_one(eager, real))

    def test_in_a_static_cache(self):
        ours, eager = pair("llama")
        cache = transformers.StaticCache(ours.config, max_cache_len=30)
        with torch.no_grad():
            parts = [
                ours(IDS[:, s], past_key_values=cache, position_ids=POSITIONS[:, s]) for s in (slice(5), slice(5, None))
            ]
            assert_same(torch.cat([x.logits for x in parts], 1).flatten(0, 1), one_by_one(eager))

    def test_in_an_encoder(self):
        ours, eager = pair("bert")
        assert_same(ours(IDS, position_ids=POSITIONS).logits.flatten(0, 1), one_by_one(eager))


class TestGeneration:
    @pytest.mark.parametrize(("cache", "padding"), [("dynamic", "none"), ("dynamic", "left"), ("static", "left")])
    @pytest.mark.parametrize("kind", DECODERS)
    def test_decoders(self, kind, cache, padding):
        if (kind, cache, transformers.__version__[:4]) == ("llama4_text", "static", "5.17"):
            pytest.skip("transformers 5.17 fails here with any attention")
        inputs = {"input_ids": IDS, "attention_mask": PADDINGS[padding]}
        assert_like_eager(kind, generate, **inputs, cache_implementation=cache)

    @pytest.mark.parametrize("cache", ["dynamic", "static"])
    def test_a_window_that_fills_up(self, cache):
        assert_like_eager("qwen3", generate, input_ids=IDS[:, :3], max_new_tokens=5, cache_implementation=cache)

    @pytest.mark.parametrize("cache", ["dynamic", "static"])
    def test_after_right_padding(self, cache):
        inputs = {"input_ids": IDS, "attention_mask": PADDINGS["right"]}
        assert_like_eager("llama", generate, **inputs, cache_implementation=cache)

    @pytest.mark.parametrize(("cache", "beams"), [("dynamic", 2), ("static", 1)])
    @pytest.mark.parametrize("kind", TRANSLATORS)
    def test_translators(self, kind, cache, beams):
        inputs = {"input_ids": IDS, "attention_mask": PADDINGS["right"], "num_beams": beams}
        assert_like_eager(kind, generate, **inputs, cache_implementation=cache)

    def test_whisper(self):
        sound = torch.randn(2, 8, 2 * LENGTH, generator=torch.manual_seed(0))
        assert_like_eager("whisper", generate, input_features=sound)

    @pytest.mark.parametrize("kind", ["llama", "mistral"])
    def test_several_tokens_after_a_cache(self, kind):
        ours, eager = pair(kind)
        cache = transformers.DynamicCache(config=ours.config)
        logits = [ours(ids, past_key_values=cache).logits for ids in IDS.split(12, 1)]
        assert_same(torch.cat(logits, 1), eager(IDS).logits)

    @pytest.mark.parametrize("kind", ["llama", "gemma2"])
    def test_continuous_batching(self, kind, problems, monkeypatch):
        if transformers.__version__.startswith("5.17"):  # without psutil, it finds no memory at all on a CPU
            handler = transformers.generation.continuous_batching.cache.PagedAttentionMemoryHandler
            monkeypatch.setattr(handler, "get_available_memory", lambda _: 1 << 28)
        ours, prompts = build(kind), [IDS[0].tolist(), IDS[1, :3].tolist(), IDS[2, :9].tolist()]
        settings = transformers.GenerationConfig(max_new_tokens=4, do_sample=False, eos_token_id=-1)
        batching = transformers.ContinuousBatchingConfig(num_blocks=32, block_size=8, max_batch_tokens=16)
        results = ours.generate_batch(prompts, settings, continuous_batching_config=batching, progress_bar=False)
        expected = [generate(pair(kind)[1], input_ids=torch.tensor([x]))[0][0, -4:].tolist() for x in prompts]
        assert [x.generated_tokens for x in results.values()] == expected
        assert problems
        assert ours.config._attn_implementation == "attentile"
        if not transformers.__version__.startswith("5.17"):  # layers of full attention gather nothing
            gathered = [x for x in problems if x.page_table is None and x.k.shape[1] > x.q.shape[1]]
            assert any(x.page_table is not None for x in problems) and bool(gathered) == (kind == "gemma2")


class TestCompiled:
    @staticmethod
    def compiled(kind):
        def backend(graph, _):
            """Inductor is too slow to run here. It does not escape the messages of assertions."""
            messages = [x.args[1] for x in graph.graph.nodes if x.target is torch._assert_async]
            assert messages
            assert not set("".join(messages)) & set("'\"\\")
            return graph

        torch.compiler.reset()
        return torch.compile(build(kind), fullgraph=True, backend=backend)

    def test_one_graph_serves_packed_and_whole_rows(self):
        ours, eager = self.compiled("qwen3"), pair("qwen3")[1]
        assert_same(ours(IDS, **PACKINGS["positions"]).logits.flatten(0, 1), one_by_one(eager))
        with torch.compiler.set_stance("fail_on_recompile"):
            logits = ours(IDS, position_ids=torch.arange(LENGTH).repeat(3, 1), use_cache=False).logits
        assert_same(logits, eager(IDS).logits)

    @pytest.mark.parametrize("kind", ["llama4_text", "modernbert"])
    def test_one_graph_serves_any_padding(self, kind):
        ours, eager = self.compiled(kind), pair(kind)[1]
        for stance, real in (("default", PADDINGS["left"]), ("fail_on_recompile", PADDINGS["gaps"])):
            with torch.compiler.set_stance(stance):
                assert_same(*(x(IDS, attention_mask=real).logits[real.bool()] for x in (ours, eager)))

    def test_one_graph_serves_every_step_of_a_static_cache(self):
        ours, eager = (build("llama", x, num_hidden_layers=1) for x in ("attentile", "eager"))
        graphs = []
        torch.compiler.reset()
        config = transformers.CompileConfig(fullgraph=True, mode=None, backend=lambda x, _: graphs.append(x) or x)
        config._compile_all_devices = True
        inputs = {"input_ids": IDS, "attention_mask": PADDINGS["left"]}
        result = generate(ours, **inputs, cache_implementation="static", compile_config=config)
        assert_same(result, generate(eager, **inputs))
        assert len(graphs) == 1


class TestRefusals:
    @pytest.mark.parametrize(
        ("inputs", "cause"),
        [
            ({"output_attentions": True}, "output_attentions"),
            ({"indices": torch.zeros(1)}, "does not know"),
            ({"attention_mask": torch.ones(3, 15)}, "a mask made for"),
            ({"attention_mask": torch.ones(2, LENGTH)}, "attention_mask of shape"),
            ({"cu_seq_lens_k": OFFSETS}, "without cu_seq_lens_q"),
            ({"cu_seq_lens_q": OFFSETS, "attention_mask": torch.zeros(3, 1, 1, LENGTH)}, "ready-made"),
            ({"seq_idx": POSITIONS[:, 1:]}, "seq_idx of shape"),
        ],
    )
    def test_input(self, inputs, cause):
        with pytest.raises(NotImplementedError, match=cause):
            pair("llama")[0](IDS, use_cache=False, **inputs)

    def test_offsets_meant_for_another_stack(self):
        with pytest.raises(NotImplementedError, match="cu_seq_lens"):
            pair("bert")[0](IDS, cu_seq_lens_q=OFFSETS[:-1])

    def test_old_transformers(self, monkeypatch):
        monkeypatch.setattr("transformers.__version__", "4.57.1")
        with pytest.raises(ImportError, match=r"5\.17 or newer, found 4\.57\.1"):
            attentile.compat.transformers.register()
