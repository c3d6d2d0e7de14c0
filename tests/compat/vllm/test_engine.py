"""Real vLLM generates on the CPU with attentile's back ends, and must give transformers' greedy tokens."""

import contextlib
import gc
import importlib

import pytest
import torch
import transformers
import vllm_harness  # noqa: F401

import attentile

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="hide the GPU with CUDA_VISIBLE_DEVICES=")

SIZES = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
TINY = SIZES | {"initializer_range": 0.3, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 0}
CHUNK = 32  # tokens to a step


@pytest.fixture(scope="module", autouse=True)
def platform():
    """vLLM's CPU platform ignores the user's choice of back end. This one checks it and obeys, as the GPU's does."""
    from vllm.platforms.cpu import CpuPlatform
    from vllm.platforms.interface import DeviceCapability
    from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum

    def choose(selected_backend, attn_selector_config, num_heads=None):
        asked = attn_selector_config._asdict() | {"device_capability": DeviceCapability(9, 0)}
        assert selected_backend.get_class().validate_configuration(**asked) == []
        return selected_backend.get_path()

    def configure(config, configure=CpuPlatform.check_and_update_config):
        """It would turn off chunks and prefix caching for MLA."""
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(type(config.model_config), "use_mla", False)
            configure(config)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.ops._C, "init_cpu_memory_env", lambda nodes: None, raising=False)  # a compiled operator
        patch.setattr(CpuPlatform, "get_attn_backend_cls", staticmethod(choose))
        patch.setattr(CpuPlatform, "check_and_update_config", staticmethod(configure))
        prefill = staticmethod(lambda _: MLAPrefillBackendEnum.ATTENTILE.get_class())
        patch.setattr(CpuPlatform, "get_mla_prefill_backend_cls", prefill)
        patch.setattr(torch, "set_num_threads", torch.set_num_threads)  # vLLM replaces it
        patch.setattr(gc, "collect", lambda *_: 0)  # vLLM would spend seconds on it for each engine
        pytest.importorskip("triton_interpreter").prepare(patch)
        yield


@contextlib.contextmanager
def engine(path, backend="ATTENTILE", **settings):
    from vllm import LLM, ModelRegistry
    from vllm.distributed import cleanup_dist_env_and_memory

    # Given the class itself, vLLM starts no second process to look at it.
    (name,) = transformers.AutoConfig.from_pretrained(path).architectures
    if hasattr(lazy := ModelRegistry.models[name], "module_name"):
        ModelRegistry.register_model(name, getattr(importlib.import_module(lazy.module_name), lazy.class_name))
    sizes = {"max_model_len": 128, "max_num_seqs": 4, "block_size": 16, "kv_cache_memory_bytes": 32 << 20}
    plain = {"dtype": "float32", "enforce_eager": True, "skip_tokenizer_init": True}
    plain["compilation_config"] = {"custom_ops": ["none"]}
    try:
        yield LLM(str(path), attention_backend=backend, **sizes | plain | settings)
    finally:
        cleanup_dist_env_and_memory()


def generates(model, path, prompts, new=6, **settings):
    """The last prompt comes later, and starts as the first does. Gives what attentile ran."""
    from vllm import SamplingParams

    greedy = SamplingParams(temperature=0, max_tokens=new, ignore_eos=True, detokenize=False)
    settings |= {"enable_chunked_prefill": True, "max_num_batched_tokens": CHUNK, "enable_prefix_caching": True}
    with engine(path, **settings) as llm, attentile.explain() as report:
        rounds = [[{"prompt_token_ids": x} for x in part] for part in (prompts[:-1], prompts[-1:])]
        results = [x for part in rounds for x in llm.generate(part, greedy, use_tqdm=False)]
    assert len(prompts[0]) > CHUNK and results[-1].num_cached_tokens >= 16
    for prompt, result in zip(prompts, results, strict=True):
        tokens = list(result.outputs[0].token_ids)
        with torch.no_grad():
            logits = model(torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :]
        assert len(tokens) == new and tokens == logits.argmax(1).tolist()
    return str(report)


def tiny(config, folder, kind=transformers.AutoModelForCausalLM):
    torch.manual_seed(0)
    model = kind.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        for name, x in model.named_parameters():
            if name.endswith("sinks"):
                x.normal_(3, 2)
    model.save_pretrained(folder)
    return model, folder


def random_prompts():
    first, second, third = torch.randint(2, 96, (3, 70), generator=torch.manual_seed(1)).tolist()
    return [first, second[:5], third[:41], first + second[:9]]


@pytest.mark.pretrained
def test_smollm2():
    name = "HuggingFaceTB/SmolLM2-135M"
    story = (
        "The lighthouse keeper climbed the stairs each evening, lit the great lamp, and wrote in his book the name of "
    )
    story += "every ship that passed the rocks before dawn. "
    texts = [story + "One night he", "The capital of France is", "def fibonacci(n):", story + "In winter the sea"]
    prompts = transformers.AutoTokenizer.from_pretrained(name)(texts).input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="eager")
    assert "paged" in generates(model, name, prompts, new=8)


def test_a_window_and_sinks(tmp_path):
    kinds = ["sliding_attention", "full_attention"]
    config = transformers.GraniteSWAConfig(**TINY, num_key_value_heads=2, sliding_window=20, layer_types=kinds)
    assert "sinks" in generates(*tiny(config, tmp_path), random_prompts())


def test_softcap(tmp_path):
    caps = {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 16, "tie_word_embeddings": True}
    config = transformers.Gemma2Config(**TINY, **caps, num_key_value_heads=2, head_dim=16, sliding_window=20)
    generates(*tiny(config, tmp_path), random_prompts())


def test_alibi(tmp_path):
    config = transformers.BloomConfig(vocab_size=96, hidden_size=64, n_layer=2, n_head=4, initializer_range=0.3)
    generates(*tiny(config, tmp_path), random_prompts())


def test_mla(tmp_path):
    dims = {"kv_lora_rank": 512, "q_lora_rank": 32, "qk_nope_head_dim": 32, "qk_rope_head_dim": 64, "v_head_dim": 32}
    config = transformers.DeepseekV3Config(**TINY, **dims, num_key_value_heads=4, first_k_dense_replace=2)
    report = generates(*tiny(config, tmp_path), random_prompts(), backend="ATTENTILE_MLA")
    assert "paged" in report and "packed" in report


def test_speculation(tmp_path):
    model, folder = tiny(transformers.LlamaConfig(**TINY, num_key_value_heads=2), tmp_path / "target")
    _, draft = tiny(
        transformers.LlamaConfig(**TINY | {"num_hidden_layers": 1}, num_key_value_heads=2), tmp_path / "draft"
    )
    drafting = {"method": "draft_model", "model": str(draft), "num_speculative_tokens": 2}
    generates(model, folder, random_prompts(), speculative_config=drafting | {"attention_backend": "ATTENTILE"})


def test_an_encoder(tmp_path):
    model, folder = tiny(transformers.BertConfig(**SIZES, initializer_range=0.3), tmp_path, transformers.AutoModel)
    prompts = random_prompts()
    (folder / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\n")  # pooling insists on a tokenizer
    with engine(folder, runner="pooling", skip_tokenizer_init=False) as llm, attentile.explain() as report:
        results = llm.embed([{"prompt_token_ids": x} for x in prompts], use_tqdm=False)
    assert "packed" in str(report)
    for prompt, result in zip(prompts, results, strict=True):
        expected = torch.nn.functional.normalize(model(torch.tensor([prompt])).last_hidden_state[0, 0], dim=0)
        torch.testing.assert_close(torch.tensor(result.outputs.embedding), expected, atol=1e-4, rtol=0)
