"""The back ends on vLLM's own cache layouts and metadata, with padded rows, and on a GPU in a replayed graph."""

import itertools
from types import SimpleNamespace

import paged_harness
import pytest
import torch
import vllm_harness  # noqa: F401
from harness import BF16, CPU, HOPPER, TRITON, WARP, Target, capture, finish, on, params, python, same_bits
from oracle import Results
from paged_harness import FP8, bits
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.attention.mla_attention import MLACommonDecodeMetadata
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.kv_cache_layout import KVCacheLayout

import attentile
from attentile.compat.vllm import attention, mla

PAGE, POOL, WIDTH, HEADS = 16, 80, 24, 8
MIXED = [([1, 70, 1, 4], [300, 130, 17, 50]), ([40, 1], [40, 333])]  # the queries and the keys of two batches
DECODES = [([1, 1, 1], [300, 16, 33]), ([1] * 5, [1, 64, 100, 17, 380])]
TUNED = HOPPER, WARP, CPU


@pytest.fixture(autouse=True)
def _config():
    with set_current_vllm_config(VllmConfig()):
        yield


class Buffers:
    """A layer's inputs, which stay where they are from step to step, as vLLM keeps them for its graphs."""

    def __init__(self, target, tokens, requests, layout="LBNHC", *, kv_heads=2, dims=(64, 64), fp8=False, latent=False):
        self.target, self.kv_heads, self.dims, self.latent = target, kv_heads, dims, latent
        order, shape = KVCacheLayout[layout].stride_order, (3, POOL, kv_heads, PAGE, dims[0] + dims[1] * (not latent))
        with torch.device(target.device):
            memory = torch.zeros([shape[x] for x in order], dtype=torch.uint8 if fp8 else target.dtype)
            self.cache = memory.permute([order.index(x) for x in range(5)])[1]  # the second of three layers
            widths = HEADS * dims[0], kv_heads * dims[0], kv_heads * dims[1]
            parts = torch.zeros(tokens, sum(widths), dtype=target.dtype).split(widths, 1)
            self.q, self.k, self.v = (x.unflatten(1, (-1, n)) for x, n in zip(parts, (dims[0], *dims), strict=True))
            self.out = torch.zeros(tokens, HEADS, dims[1], dtype=target.dtype)
            self.starts, self.lengths = (torch.zeros(n, dtype=torch.int32) for n in (requests + 1, requests))
            self.table, self.slots = torch.zeros(requests, WIDTH, dtype=torch.int32), torch.full((tokens,), -1)
            k_scale = torch.tensor(0.25) if latent else torch.linspace(0.25, 0.5, kv_heads)
            self.layer = SimpleNamespace(_k_scale=k_scale, _v_scale=k_scale if latent else torch.tensor(0.125))
        self.scales = {"k_scale": self.layer._k_scale, "v_scale": self.layer._v_scale} if fp8 else {}

    def fill(self, queries, lengths):
        """A new batch, whose new tokens are not stored yet. Padding and unused slots hold NaN. Gives its Case."""
        case = self.target.packed(
            queries, lengths, heads=HEADS, kv_heads=self.kv_heads, dim=self.dims[0], dim_v=self.dims[1]
        )
        case.d_out = case.d_lse = None
        case.v = case.k[..., : self.dims[1]] if self.latent else case.v
        counts = [-(-n // PAGE) for n in lengths]
        pages = (1 + torch.randperm(POOL - 1, generator=torch.manual_seed(0)))[: sum(counts)].split(counts)
        self.table.zero_(), self.lengths.zero_(), self.slots.fill_(-1), self.starts.fill_(sum(queries))
        self.starts[: len(queries) + 1], self.lengths[: len(lengths)] = case.cu_q, case.cu_k.diff()
        slots, new = [], []
        for b, (count, length) in enumerate(zip(queries, lengths, strict=True)):
            self.table[b, : len(pages[b])], n = pages[b], torch.arange(length)
            slots.append(pages[b][n // PAGE] * PAGE + n % PAGE), new.append(n >= length - count)
        slots, new = (torch.cat(x).to(self.target.device) for x in (slots, new))
        self.slots[: sum(queries)] = slots[new]
        for buffer, rows in ((self.q, case.q), (self.k, case.k[new]), (self.v, case.v[new]), (self.out, self.out[:0])):
            buffer.fill_(torch.nan)[: len(rows)] = rows
        if self.scales:
            sides = zip((case.k, case.v), self.scales.values(), strict=True)
            case.k, case.v = ((x.float() / scale.view(-1, 1)).to(FP8) for x, scale in sides)
        rows = bits(case.k) if self.latent else torch.cat([bits(case.k), bits(case.v)], 2)
        bits(self.cache).fill_(255 if self.scales else -1)[slots[~new] // PAGE, :, slots[~new] % PAGE] = rows[~new]
        return case

    def metadata(self, most_queries, causal=True):
        common = CommonAttentionMetadata(
            query_start_loc=self.starts,
            query_start_loc_cpu=self.starts.cpu(),
            seq_lens=self.lengths,
            num_reqs=len(self.lengths),
            num_actual_tokens=len(self.q),
            max_query_len=most_queries,
            max_seq_len=PAGE * WIDTH,
            block_table_tensor=self.table,
            slot_mapping=self.slots,
            causal=causal,
        )
        builder = attention.Backend.get_builder_cls()(None, ["layer"], VllmConfig(), self.q.device)
        return builder.build_for_cudagraph_capture(common)

    def step(self, impl, most_queries, causal=True):
        metadata = self.metadata(most_queries, causal)

        def run():
            impl.do_kv_cache_update(self.layer, self.k, self.v, self.cache, self.slots)
            return impl.forward(self.layer, self.q, self.k, self.v, self.cache, metadata, self.out)

        return run

    def serves(self, run, batches, **options):
        """A GPU captures the step once, on an empty batch, and replays it for each of these."""
        if self.target.device == "cuda":
            run()
            graph, out = capture(run)
        for queries, lengths in batches:
            case = self.fill(queries, lengths)
            result = run() if self.target.device == "cpu" else graph.replay() or out
            paged_harness.verify(Results(result[: sum(queries)], None), case, **self.scales, **options)
            assert not result[sum(queries) :].any()


def layer(target, dim=64, **settings):
    with torch.device(target.device):
        return attention.Backend.get_impl_cls()(HEADS, dim, dim**-0.5, 2, **settings)


@on(*TUNED)
def test_a_large_batch_looks_for_shared_prefixes(target):
    assert not Buffers(target, 6, 6).metadata(1).shared_prefixes
    buffers = Buffers(target, 32, 32)
    assert buffers.metadata(1).shared_prefixes
    buffers.serves(buffers.step(layer(target), 1), DECODES, causal=True)


@on(*TUNED)
@pytest.mark.parametrize("layout", [x.name for x in KVCacheLayout])
def test_every_layout_with_mixed_batches_and_with_decodes(target, layout):
    for tokens, most, batches in ((96, 96, MIXED), (6, 1, DECODES)):
        buffers = Buffers(target, tokens, 6, layout)
        buffers.serves(buffers.step(layer(target), most), batches, causal=True)


@on(*TUNED)
def test_fp8_pages(target):
    buffers = Buffers(target, 96, 6, fp8=True)
    buffers.serves(buffers.step(layer(target, kv_cache_dtype="fp8"), 96), MIXED, causal=True)


@on(HOPPER, CPU)
def test_values_narrower_than_keys(target):
    buffers = Buffers(target, 96, 6, dims=(192, 128))
    buffers.serves(buffers.step(layer(target, 192), 96), MIXED, causal=True)


@on(HOPPER, CPU)
def test_a_window_sinks_softcap_and_alibi(target):
    buffers, slopes = Buffers(target, 96, 6), [2.0**-n for n in range(HEADS)]
    sinks = torch.zeros(HEADS, dtype=BF16, device=target.device)
    impl = layer(target, sliding_window=20, sinks=sinks, logits_soft_cap=3.0, alibi_slopes=slopes)
    for weights in (1.0, 3.0):  # they are loaded again
        sinks.fill_(weights)
        impl.process_weights_after_loading(target.dtype)
    options = {"window": (19, 0), "sinks": sinks, "softcap": 3.0, "alibi_slopes": sinks.new_tensor(slopes).float()}
    buffers.serves(buffers.step(impl, 96), MIXED, causal=True, **options)


@on(HOPPER, CPU)
def test_requests_that_are_not_causal(target):
    buffers, flags = Buffers(target, 96, 6), target.index([1, 0, 1, 1, 0, 0])
    buffers.serves(buffers.step(layer(target, attn_type="encoder_decoder"), 96, False), MIXED)
    options = {"window": (19, 19), "mask": lambda b, h, i, j: (j <= i) | (b == 1)}
    buffers.serves(buffers.step(layer(target, sliding_window=20), 96, flags), MIXED, **options)


@on(HOPPER, CPU)
def test_an_encoder_has_no_cache(target):
    buffers, impl = Buffers(target, 400, 4), layer(target, attn_type="encoder_only", sliding_window=9)
    batches = [(x, x) for x in ([1, 300, 17], [90])]
    buffers.serves(buffers.step(impl, 400, False), batches, window=(8, 8))
    assert buffers.cache.isnan().all()


@on(TRITON, Target("triton", "cpu", torch.float32))
def test_batch_invariance_holds_however_a_prompt_is_cut(target, monkeypatch):
    """The window of token 277 starts with a block of keys, which its later neighbours see only in part."""
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    impl, buffers, results = layer(target, sliding_window=150), Buffers(target, 280, 2), []
    buffers.fill([280], [280])
    impl.do_kv_cache_update(buffers.layer, buffers.k, buffers.v, buffers.cache, buffers.slots)
    q, buffers.table[1] = buffers.q.clone(), buffers.table[0]
    for chunks in ([(250, 280), (0, 0)], [(9, 10), (261, 278)], [(277, 278), (0, 1)]):
        counts = [end - start for start, end in chunks]
        buffers.q, buffers.out = torch.cat([q[slice(*x)] for x in chunks]), torch.zeros_like(q[: sum(counts)])
        buffers.starts, buffers.lengths = target.offsets(counts), target.index([end for _, end in chunks])
        out = impl.forward(
            buffers.layer, buffers.q, None, None, buffers.cache, buffers.metadata(max(counts)), buffers.out
        )
        results.append(out[list(itertools.chain(*(range(*x) for x in chunks))).index(277)])
    assert results[0].isfinite().all() and all(same_bits(x, results[0]) for x in results)


@on(HOPPER, CPU)
def test_a_bad_slot_or_page_is_reported(target):
    for name, words in (("slots", r"slots\[0\]"), ("table", "page_table")):
        buffers = Buffers(target, 96, 6)
        buffers.fill(*MIXED[0])
        getattr(buffers, name).view(-1)[0] = POOL * PAGE
        run = buffers.step(layer(target), 96)
        with pytest.raises(ValueError, match=words):
            run().cpu(), run()


@on(CPU)
def test_the_run_that_measures_memory_gives_zeros(target):
    x, impl = torch.ones(3, HEADS, 64), layer(target)
    impl.do_kv_cache_update(None, x, x, torch.tensor([]), torch.zeros(3))
    assert not impl.forward(None, x, x, x, torch.tensor([]), None, x.clone()).any()


@pytest.mark.parametrize("target", params(HOPPER, CPU))  # not the fixture, since FP8 may take another back end
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("queries", [1, 3])
def test_mla_decodes(target, fp8, queries):
    buffers = Buffers(target, 6 * queries, 6, "BLHNC", kv_heads=1, dims=(576, 512), fp8=fp8, latent=True)
    dims = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "qk_head_dim": 192, "v_head_dim": 128}
    unset = "alibi_slopes", "sliding_window", "logits_soft_cap", "kv_sharing_target_layer_name", "q_lora_rank"
    settings = {"num_heads": HEADS, "head_size": 576, "scale": 0.05, "num_kv_heads": 1, "attn_type": "decoder"}
    kind, cache = "fp8" if fp8 else "auto", buffers.cache.squeeze(1)
    impl = mla.Backend.get_impl_cls()(**settings, **dims, **dict.fromkeys(unset), kv_cache_dtype=kind, kv_b_proj=None)
    step = SimpleNamespace(num_decodes=6, decode=MLACommonDecodeMetadata(buffers.table, buffers.lengths, None))

    def run():
        latent, rotary = buffers.k.split([512, 64], 2)
        impl.do_kv_cache_update(latent[:, 0], rotary, cache, buffers.slots, kind, buffers.layer._k_scale)
        return impl.forward_mqa(buffers.q.split([512, 64], 2), cache, step, buffers.layer)[0]

    batches = [([queries] * len(x), x) for x in ([300, 16, 33], [3, 64, 100, 17, 380])]
    buffers.serves(run, batches, causal=True, scale=0.05)


@on(HOPPER, CPU)
def test_mla_prefills_in_chunks(target):
    case = target.packed([200, 90], [330, 100], heads=4, kv_heads=4, dim=192, dim_v=128)
    case.d_out = case.d_lse = None
    new = torch.cat([torch.arange(330) >= 130, torch.arange(100) >= 10])
    prefill = mla.Prefill(4, 0.05, 512, 128, 64, 128, None).clone()
    prefill.prepare_metadata(SimpleNamespace(query_start_loc=case.cu_q))
    chunk, out = SimpleNamespace(query_start_loc=case.cu_q, cu_seq_lens=target.offsets([130, 10])), case.v[new]
    own = prefill.run_prefill_new_tokens(case.q, case.k[new], case.v[new], True)
    earlier = prefill.run_prefill_context_chunk(chunk, case.q, case.k[~new], case.v[~new], out)
    assert earlier[0] is out
    paged_harness.verify(Results(*attentile.merge(*zip(own, earlier, strict=True))), case, causal=True, scale=0.05)


@pytest.mark.parametrize(
    ("backend", "asked", "reason"),
    [
        (attention, {"has_sink": True, "has_sliding_window": True, "use_batch_invariant": True}, None),
        (attention, {"kv_cache_dtype": "fp8", "use_per_head_quant_scales": True, "use_non_causal": True}, None),
        (mla, {"use_mla": True, "head_size": 576, "kv_cache_dtype": "fp8"}, None),
        (attention, {"use_mla": True}, "needs ATTENTILE_MLA"),
        (attention, {"head_size": 640}, "head_size"),
        (attention, {"kv_cache_dtype": "fp8_e5m2"}, "kv_cache_dtype"),
        (attention, {"kv_cache_dtype": "float16"}, "the model's dtype"),
        (attention, {"use_mm_prefix": True}, "multimodal"),
        (attention, {"use_dcp": True}, "DCP"),
        (attention, {"use_batch_invariant": True, "attn_type": "encoder_only"}, "batch invariance"),
        (attention, {"device_capability": DeviceCapability(7, 5)}, "compute capability"),
        (mla, {"use_mla": True, "head_size": 576, "use_sparse": True}, "sparse"),
        (mla, {"use_mla": True, "head_size": 576, "use_batch_invariant": True}, "batch invariance"),
    ],
)
def test_it_declares_just_what_it_supports(backend, asked, reason):
    usual = dict.fromkeys(("use_mla", "has_sink", "use_sparse", "use_mm_prefix", "use_per_head_quant_scales"), False)
    usual |= {"head_size": 128, "dtype": BF16, "kv_cache_dtype": "auto", "block_size": 16, "attn_type": "decoder"}
    reasons = backend.Backend.validate_configuration(**usual | {"device_capability": DeviceCapability(9, 0)} | asked)
    assert reason in " ".join(reasons) if reason else not reasons


def test_the_entry_point_names_the_back_ends_and_loads_nothing():
    script = """
        import sys, vllm.plugins
        from vllm.v1.attention.backends.registry import AttentionBackendEnum as names

        vllm.plugins.load_general_plugins()
        sys.modules["attentile_vllm"].register()
        print(names.ATTENTILE.name, names.ATTENTILE_MLA.name, "attentile" in sys.modules)
    """
    assert finish(python(script)).splitlines()[-1] == "ATTENTILE ATTENTILE_MLA False"
