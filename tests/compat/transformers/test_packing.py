"""Packed documents, however they are marked, each give what they give alone. Or the call says why they cannot."""

import contextlib
import sys
import threading

import pytest
import torch
from transformers_models import IDS, LENGTH, PADDINGS, assert_same, build, on_cpu, pair, step, transformers

pytestmark = [on_cpu, pytest.mark.usefixtures("target")]

LENGTHS = (5, 1, 3, 11)
ROW = IDS[:1]
POSITIONS = torch.cat([torch.arange(x) for x in LENGTHS])[None]
NUMBERS = (POSITIONS == 0).cumsum(1)
OFFSETS = torch.tensor([0, *LENGTHS]).cumsum(0).int()
MARKS = {
    "position_ids": {"position_ids": POSITIONS},
    "cu_seq_lens": {"cu_seq_lens_q": OFFSETS, "cu_seq_lens_k": OFFSETS},
    "seq_idx": {"seq_idx": NUMBERS.int()},
    "numbers in the mask": {"attention_mask": NUMBERS},
}
APART = (NUMBERS[:, None, :, None] == NUMBERS[:, None, None, :]).tril()


def alone(model, lengths=LENGTHS, ids=ROW):
    return torch.cat([model(x).logits for x in ids.split(lengths, 1)], 1)


def test_llama_4_with_the_flattening_collator():
    (ours, eager), lengths = pair("llama4_text"), (5, 3, 6)
    batch = transformers.DataCollatorWithFlattening()([{"input_ids": x} for x in IDS[0, :14].split(lengths)])
    assert_same(ours(**batch).logits, alone(eager, lengths, batch["input_ids"]))


@pytest.mark.parametrize("marks", MARKS)
@pytest.mark.parametrize("kind", ["llama4_text", "gpt_oss", "gpt2", "bert", "roberta"])
def test_every_way_to_mark_them(kind, marks):
    """Llama 4 has chunks and tells its layers nothing. The last three add positions, and RoBERTa's start at 1."""
    ours, eager = pair(kind)
    inputs = {name: x + (name == "position_ids" and kind == "roberta") for name, x in MARKS[marks].items()}
    assert_same(ours(ROW, **inputs).logits, alone(eager))


@pytest.mark.parametrize("marks", ["position_ids", "numbers in the mask"])
@pytest.mark.parametrize("kind", ["llama4_text", "gpt2"])
def test_with_padding_before_and_between_them(kind, marks):
    (ours, eager), real = pair(kind), torch.tensor([[0] * 3 + [1] * 6 + [0] * 2 + [1] * 9])
    inputs = {"attention_mask": real * (1 + (torch.arange(LENGTH) > 9))}
    if marks == "position_ids":
        inputs = {"attention_mask": real, "position_ids": torch.tensor([[1, 1, 1, *range(6), 0, 0, *range(9)]])}
    assert_same(ours(ROW, **inputs).logits[real.bool()], alone(eager, (6, 9), ROW[real.bool()][None])[0])


def test_gradients_when_layers_run_again():
    ours, eager = build("llama4_text").train(), pair("llama4_text")[1]
    ours.gradient_checkpointing_enable()
    eager.zero_grad()
    alone(eager).sin().sum().backward()
    found = step(ours, input_ids=ROW, **MARKS["numbers in the mask"])
    assert_same([found[name] for name, _ in eager.named_parameters()], [x.grad for x in eager.parameters()])


def test_offsets_beside_a_ready_made_mask():
    ours, eager = pair("llama")
    assert_same(ours(ROW, attention_mask=torch.ones_like(APART).tril(), **MARKS["cu_seq_lens"]).logits, alone(eager))


def test_positions_of_a_tree_of_drafts_mark_nothing():
    mask = torch.ones(1, 1, 5, 5).tril()
    mask[..., 3:, 2] = 0
    inputs = {"attention_mask": mask.log(), "position_ids": torch.tensor([[0, 1, 2, 2, 1]])}
    assert_same(*(model(ROW[:, :5], **inputs).logits for model in pair("llama")))


def test_a_jump_begins_one_where_transformers_says_so():
    inputs = {"position_ids": POSITIONS + 7 * (torch.arange(LENGTH) > 14), "use_cache": False}
    assert_same(*(model(ROW, **inputs).logits for model in pair("llama")))


def test_however_the_model_is_called():
    ours, eager = build("llama4_text", "eager"), pair("llama4_text")[1]
    ours.config._attn_implementation = "attentile"
    assert_same(ours.lm_head(ours.model.forward(ROW, None, POSITIONS).last_hidden_state), alone(eager))


def test_a_call_in_another_thread_keeps_its_own():
    ours, eager, results = build("llama4_text"), pair("llama4_text")[1], []

    def interrupt(*_):
        handle.remove()
        thread = threading.Thread(target=lambda: results.append(ours(ROW).logits))
        thread.start()
        thread.join()

    handle = ours.model.embed_tokens.register_forward_hook(interrupt)
    assert_same([ours(ROW, position_ids=POSITIONS).logits, *results], [alone(eager), eager(ROW).logits])


def test_a_failed_call_leaves_none_behind():
    ours, eager = pair("llama4_text")
    with pytest.raises(IndexError):
        ours(ROW + 1000, position_ids=POSITIONS)
    assert_same(ours(ROW).logits, eager(ROW).logits)


class TestCaches:
    def test_one_that_begins_right_after_the_cache(self):
        (ours, eager), cache = pair("llama"), transformers.DynamicCache()
        parts = zip(ROW.split((5, 15), 1), POSITIONS.split((5, 15), 1), strict=True)
        logits = [ours(ids, position_ids=positions, past_key_values=cache).logits for ids, positions in parts]
        assert_same(torch.cat(logits, 1), alone(eager))

    @torch.no_grad()
    def test_going_on_from_several_is_refused_until_it_is_emptied(self):
        ours, eager = pair("llama")
        cache = transformers.StaticCache(ours.config, max_cache_len=30)
        ours(ROW, position_ids=POSITIONS, past_key_values=cache)
        for _ in range(2):
            with pytest.raises(NotImplementedError, match="cache that holds several"):
                ours(ROW[:, :1], position_ids=torch.tensor([[11]]), past_key_values=cache)
        cache.reset()
        logits = [ours(x, past_key_values=cache).logits for x in ROW.split(LENGTH - 1, 1)]
        assert_same(torch.cat(logits, 1), eager(ROW).logits)


class TestOtherLayersThatMixTokens:
    @staticmethod
    def install_kernel(monkeypatch, model, separates):
        """Stands in for the causal_conv1d package, which needs a GPU."""

        def convolve(x, weight, bias=None, activation=None, seq_idx=None, **_):
            lengths = (
                seq_idx.unique(return_counts=True)[1].tolist() if separates and seq_idx is not None else x.shape[2]
            )
            parts = (torch.nn.functional.pad(part, (weight.shape[1] - 1, 0)) for part in x.split(lengths, 2))
            return torch.cat([torch.conv1d(part, weight[:, None], bias, groups=len(weight)) for part in parts], 2)

        monkeypatch.setattr(sys.modules[type(model).__module__], "causal_conv1d_fn", convolve)

    @pytest.mark.parametrize("marks", [*MARKS.values(), {"attention_mask": APART}], ids=[*MARKS, "a 4-d mask"])
    def test_they_are_refused(self, marks):
        with pytest.raises(NotImplementedError, match=r"into the next \(Lfm2ShortConv\)"):
            pair("lfm2")[0](ROW, **marks)

    def test_one_document_is_not(self):
        (ours, eager), whole = pair("lfm2"), torch.tensor([0, LENGTH]).int()
        for inputs in [{"attention_mask": torch.ones_like(APART).tril()}, {"cu_seq_lens_q": whole}]:
            assert_same(ours(ROW, **inputs).logits, eager(ROW).logits)

    @pytest.mark.parametrize("marks", MARKS)
    def test_a_kernel_that_takes_the_boundaries_gets_them(self, marks, monkeypatch):
        ours = build("lfm2")
        self.install_kernel(monkeypatch, ours, separates=True)
        expected, state = alone(pair("lfm2")[1]), torch.get_rng_state()
        assert_same(ours(ROW, **MARKS[marks], use_cache=False).logits, expected)
        assert torch.equal(state, torch.get_rng_state())

    def test_a_kernel_that_ignores_them_is_found_out(self, monkeypatch):
        ours = build("lfm2")
        self.install_kernel(monkeypatch, ours, separates=False)
        with pytest.raises(NotImplementedError, match="into the next"):
            ours(ROW, **MARKS["seq_idx"])


class TestOtherRefusals:
    @pytest.mark.parametrize("marks", MARKS)
    def test_an_encoder_decoder(self, marks):
        with pytest.raises(NotImplementedError, match="which of them is its source"):
            pair("t5")[0](ROW, decoder_input_ids=ROW, **MARKS[marks])

    def test_positions_that_count_along_the_row(self):
        with pytest.raises(NotImplementedError, match="takes no position_ids"):
            pair("bart")[0].model.decoder(ROW, **MARKS["seq_idx"])

    def test_queries_that_are_scaled_by_their_place_in_the_row(self):
        short, long = (build("llama4_text", no_rope_layers=[1, 0], floor_scale=x) for x in (LENGTH + 1, LENGTH))
        assert_same(short(ROW, position_ids=POSITIONS).logits, alone(short))
        with pytest.raises(NotImplementedError, match="scales queries"):
            long(ROW, position_ids=POSITIONS)

    def test_embeddings_that_are_scaled_by_the_rows_mask_tokens(self):
        with pytest.raises(NotImplementedError, match="token_dropout"):
            build("esm", token_dropout=True, mask_token_id=int(ROW[0, 2]))(ROW, **MARKS["seq_idx"])


class TestCompiled:
    @staticmethod
    def compiled(kind, **options):
        torch.compiler.reset()
        return torch.compile(build(kind), fullgraph=True, backend="eager", **options)

    def test_one_graph_serves_chunks_in_any_documents(self):
        ours, eager = self.compiled("llama4_text"), pair("llama4_text")[1]
        assert_same(ours(ROW, position_ids=POSITIONS, attention_mask=NUMBERS).logits, alone(eager))
        with torch.compiler.set_stance("fail_on_recompile"):
            logits = ours(ROW, position_ids=torch.arange(LENGTH)[None], attention_mask=torch.ones_like(ROW)).logits
        assert_same(logits, eager(ROW).logits)

    def test_one_graph_serves_any_length(self):
        ours, eager = self.compiled("llama", dynamic=True), pair("llama")[1]
        for stance, lengths in (("default", LENGTHS), ("fail_on_recompile", (5, 1, 3, 4))):
            ids, positions = (x[0, : sum(lengths)].clone()[None] for x in (ROW, POSITIONS))
            with torch.compiler.set_stance(stance):
                assert_same(ours(ids, position_ids=positions).logits, alone(eager, lengths, ids))

    def test_a_refusal_is_an_assertion(self):
        ours, eager = self.compiled("lfm2"), pair("lfm2")[1]
        assert_same(ours(ROW, position_ids=torch.arange(LENGTH)[None], use_cache=False).logits, eager(ROW).logits)
        with pytest.raises(RuntimeError, match="into the next"):
            ours(ROW, position_ids=POSITIONS, use_cache=False)


@contextlib.contextmanager
def counting_waits(monkeypatch):
    """Counts what would wait for a GPU, in the adapter and in transformers. The CPU kernels' own reads are left out."""
    waits = []

    def counted(method):
        def wrapper(*args, **kwargs):
            if "transformers" in sys._getframe(1).f_globals["__name__"].split("."):
                waits.append(method)
            return method(*args, **kwargs)

        return wrapper

    with monkeypatch.context() as patch:
        for name in ("__bool__", "__int__", "item", "tolist", "nonzero", "cpu"):
            patch.setattr(torch.Tensor, name, counted(getattr(torch.Tensor, name)))
        yield waits


@pytest.mark.parametrize(
    ("kind", "inputs", "most"),
    [
        ("llama", {}, 0),
        ("llama", {"attention_mask": PADDINGS["none"]}, 1),
        ("llama", {"attention_mask": PADDINGS["left"]}, 1),
        ("llama", {"input_ids": ROW, **MARKS["position_ids"]}, 2),
        ("llama", {"input_ids": ROW, **MARKS["position_ids"], "use_cache": False}, 2),
        ("llama", {"input_ids": ROW, **MARKS["cu_seq_lens"], "use_cache": False}, 0),
        ("llama", {"input_ids": IDS[:, :1], "position_ids": IDS[:, :1]}, 0),
        ("bert", {"attention_mask": PADDINGS["none"]}, 1),
        ("bert", {"attention_mask": PADDINGS["right"]}, 1),
        ("bert", {"attention_mask": PADDINGS["gaps"]}, 1),
        ("llama", {"input_ids": IDS[:, :1], "attention_mask": PADDINGS["left"][:, :1]}, 1),
        ("t5", {"attention_mask": PADDINGS["none"], "decoder_input_ids": IDS}, 2),
    ],
)
def test_waits_for_the_gpu(kind, inputs, most, monkeypatch):
    model = pair(kind)[0]
    with counting_waits(monkeypatch) as waits:
        model(**{"input_ids": IDS} | inputs)
    assert len(waits) <= most
