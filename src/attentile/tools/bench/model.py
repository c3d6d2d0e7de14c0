"""Whole transformers models, on attentile and on transformers' sdpa: training on a GPU, inference on a CPU."""

import contextlib
import copy
import functools
import importlib
import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import attentile
from attentile.compat import transformers as adapter
from attentile.tools import gpus, hub, timing
from attentile.tools.bench.settings import Settings
from attentile.tools.bench.steps import Row, SuiteStep
from attentile.tools.errors import one_line

# Llama 3.2 1B's layers. Its own 128k vocabulary would add 30 GB of logits at 16k tokens.
LLAMA = {"num_hidden_layers": 16, "hidden_size": 2048, "intermediate_size": 8192, "vocab_size": 32000}
LLAMA |= {"num_attention_heads": 32, "num_key_value_heads": 8}
_PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
_NEW_TOKENS = 16
TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.1, torch.float16: 0.02}  # of results, relative to their norm
# Each row of a batch, as the lengths of its documents in 64ths of the batch's tokens. The rest of a row is padding.
_BATCHES = {"whole": [[64]], "padded": [[16], [12], [8], [4]], "packed": [[24, 3, 12, 1, 8, 2, 10, 4]]}


class _Contender(NamedTuple):
    name: str
    attention: str = "sdpa"
    backend: SDPBackend | None = None


_OURS, _SDPA = _Contender("attentile", adapter.NAME), _Contender("sdpa")
_BACKENDS = [
    _Contender("sdpa, cudnn", backend=SDPBackend.CUDNN_ATTENTION),
    _Contender("sdpa, flash", backend=SDPBackend.FLASH_ATTENTION),
    _Contender("sdpa, efficient", backend=SDPBackend.EFFICIENT_ATTENTION),
]


class _Work(NamedTuple):
    run: Callable[[], Tensor]  # gives some logits of real tokens
    tokens: int
    flops: float


def steps(settings: Settings, device: torch.device) -> Iterator[SuiteStep]:
    if device.type != "cuda":
        yield SuiteStep("prefill and decoding", functools.partial(_inference, settings, device))
        return
    tokens = max(settings.lengths, default=settings.tokens)
    jobs: list[Callable[[], object]] = [functools.partial(_compile, tokens, device), _import_llama]
    for kind in _BATCHES:
        measure = functools.partial(training, LLAMA, kind, tokens, min(settings.rounds, 2), device)
        yield SuiteStep(f"training, {kind}", measure, threads=jobs if kind == "whole" else ())


def _import_llama() -> None:
    hub.transformers()
    importlib.import_module("transformers.models.llama.modeling_llama")


def _compile(tokens: int, device: torch.device) -> None:
    dim = LLAMA["hidden_size"] // LLAMA["num_attention_heads"]
    q, k = (
        torch.zeros(1, tokens, LLAMA[heads], dim, dtype=torch.bfloat16, device=device, requires_grad=True)
        for heads in ("num_attention_heads", "num_key_value_heads")
    )
    torch.autograd.grad(attentile.attention(q, k, k, causal=True), q, q.detach())


def training(config: Mapping[str, int], kind: str, tokens: int, rounds: int, device: torch.device) -> list[Row]:
    """Forward, backward and AdamW, all in bf16."""
    transformers = hub.transformers()
    rows = [[max(tokens * x // 64, 1) for x in row] for row in _BATCHES[kind]]
    length = max(map(sum, rows))
    with device:
        settings = transformers.LlamaConfig(**config, max_position_embeddings=length)
        model = transformers.AutoModelForCausalLM.from_config(settings, dtype=torch.bfloat16).train()
        real = torch.arange(length) < torch.tensor([[sum(row)] for row in rows])
        ids = torch.randint(settings.vocab_size, real.shape)
        inputs = {"labels": ids.masked_fill(~real, -100), "use_cache": False}
        if kind == "padded":
            inputs["attention_mask"] = real
        if kind == "packed":
            inputs["position_ids"] = torch.cat([torch.arange(x) for x in rows[0]])[None]
        sample = real.flatten().nonzero()[:: max(tokens // 256, 1), 0]
    optimiser = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)  # so that every turn has the same weights
    for x in model.parameters():
        x.grad = torch.zeros_like(x)
    optimiser.step()  # allocates its state, which the first contender's peak would otherwise lack

    def run() -> Tensor:
        optimiser.zero_grad()
        result = model(ids, **inputs)
        loss, logits = result.loss, result.logits.detach().flatten(0, 1)[sample]
        del result
        loss.backward()
        optimiser.step()
        return logits  # type: ignore[no-any-return]

    lengths = [x for row in rows for x in row]
    work = _Work(run, sum(lengths), 3 * _flops(model, sum(lengths), sum(x * (x + 1) // 2 for x in lengths)))
    rivals = _BACKENDS if kind == "whole" and device.type == "cuda" else [_SDPA]
    return _race(f"training, {kind}, {len(rows)} x {length} tokens", model, work, rivals, rounds)


@torch.no_grad()
def _inference(settings: Settings, device: torch.device) -> list[Row]:
    name, length = settings.model or _PRETRAINED, max(settings.lengths, default=4096)
    auto = hub.transformers().AutoModelForCausalLM
    model = auto.from_pretrained(name, dtype=torch.float32, trust_remote_code=False).to(device)
    ids = torch.randint(model.config.vocab_size, (1, length + _NEW_TOKENS), device=device)
    caches: list[Any] = []
    keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"  # the older name

    def prefill() -> Tensor:
        result = model(ids[:, :length], logits_to_keep=1, use_cache=True)
        caches[:] = [result[keyword]]
        return result.logits  # type: ignore[no-any-return]

    def decode() -> Tensor:
        cache = copy.copy(caches[0])
        cache.layers = [copy.copy(x) for x in cache.layers]  # a layer replaces its tensors, and never changes them
        return torch.cat([model(x, **{keyword: cache}).logits for x in torch.split(ids[:, length:], 1, 1)])

    rounds = min(settings.rounds, 3)
    first = _Work(prefill, length, _flops(model, length, length * (length + 1) // 2, logits=1))
    pairs = sum(range(length + 1, length + _NEW_TOKENS + 1))
    then = _Work(decode, _NEW_TOKENS, _flops(model, _NEW_TOKENS, pairs))
    rows = _race(f"{name}, prefill of {length} tokens", model, first, [_SDPA], rounds)
    return rows + _race(f"{name}, decoding after them", model, then, [_SDPA], 3 * rounds)


def _flops(model: Any, tokens: int, pairs: int, logits: int | None = None) -> float:
    """Of a forward pass in which `pairs` queries and keys meet. Padding and masked scores do not count."""
    config = model.config
    layers = model.base_model.num_parameters(exclude_embeddings=True) * tokens
    head = config.hidden_size * config.vocab_size * (tokens if logits is None else logits)
    dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return float(2 * (layers + head) + 4 * pairs * dim * config.num_attention_heads * config.num_hidden_layers)


def _race(section: str, model: Any, work: _Work, rivals: Sequence[_Contender], rounds: int) -> list[Row]:
    """Contenders take turns on one model. The first turn of each is not timed: it compiles, and gives its logits."""
    adapter.register()
    device = model.device
    logits, figures, times, refused = {}, {}, {}, []
    for contender in (_OURS, *rivals):
        try:
            logits[contender], figures[contender] = _first_turn(model, work, contender)
            times[contender] = torch.inf
        except RuntimeError as error:
            if contender is _OURS:
                raise
            refused.append(Row(contender.name, {"note": one_line(error)}, section))
    for turn in range(rounds):
        for contender in list(times)[:: -1 if turn % 2 else 1]:
            with _using(model, contender):
                times[contender] = min(times[contender], timing.fastest(work.run, device, 1))

    gpu = gpus.find(torch.cuda.get_device_name(device)) if device.type == "cuda" else None
    rows = []
    for contender, seconds in times.items():
        peak, attention = figures[contender]
        difference = float((logits[contender] - logits[_OURS]).norm() / logits[contender].norm())
        columns = {
            "ms": seconds * 1e3,
            "tokens/s": work.tokens / seconds,
            "attentile's speed-up": seconds / times[_OURS],
            "TFLOP/s": work.flops / seconds / 1e12,
            "MFU": None if gpu is None else work.flops / seconds / 1e12 / gpu.tflops_16,
            "peak GiB": peak,
            "attention's share": attention / seconds,
            "logits differ by": difference,
        }
        agree = difference <= TOLERANCES[model.dtype]
        rows.append(Row(contender.name, columns, section, None if agree else "its logits differ from attentile's"))
    return rows + refused


def _first_turn(model: Any, work: _Work, contender: _Contender) -> tuple[Tensor, tuple[float | None, float]]:
    """The logits, a GPU's peak GiB, and attention's seconds: its last call, replayed alone, times their count."""
    device, calls = model.device, 0
    last: list[Any] = []
    with _using(model, contender) as attend:

        def watched(*args: Any, **kwargs: Any) -> Any:
            nonlocal calls
            calls += 1
            tensors = [x.detach().requires_grad_(x.requires_grad) for x in args[1:4]]
            last[:] = [(args[0], tensors, args[4:], kwargs)]
            return attend(*args, **kwargs)

        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
        with _registered(contender.attention, watched):
            logits = work.run().float()
        peak = torch.cuda.max_memory_allocated(device) / 2**30 if device.type == "cuda" else None
        module, tensors, rest, keywords = last[0]

        def replay() -> None:
            out = attend(module, *tensors, *rest, **keywords)[0]
            if out.requires_grad:
                torch.autograd.grad(out, tensors, out.detach())

        return logits, (peak, calls * timing.fastest(replay, device, 2))


@contextlib.contextmanager
def _using(model: Any, contender: _Contender) -> Iterator[Callable[..., Any]]:
    """Gives the attention function in force."""
    model.set_attn_implementation(contender.attention)
    attend = hub.transformers().AttentionInterface()[contender.attention]
    if contender.backend == SDPBackend.EFFICIENT_ATTENTION:
        attend = functools.partial(_with_repeated_heads, attend)
    with contextlib.ExitStack() as stack:
        stack.enter_context(_registered(contender.attention, attend))
        if contender.backend is not None:
            stack.enter_context(sdpa_kernel(contender.backend))
            stack.enter_context(warnings.catch_warnings())
            warnings.simplefilter("ignore")  # SDPA warns about every back end that it passes over
        yield attend


def _with_repeated_heads(attend: Any, module: Any, q: Tensor, k: Tensor, v: Tensor, *rest: Any, **more: Any) -> Any:
    """SDPA's memory-efficient back end takes no grouped heads."""
    return attend(module, q, *(x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v)), *rest, **more)


@contextlib.contextmanager
def _registered(name: str, attend: Callable[..., Any]) -> Iterator[None]:
    interface = hub.transformers().AttentionInterface
    before = interface()[name]
    interface.register(name, attend)
    try:
        yield
    finally:
        interface.register(name, before)
