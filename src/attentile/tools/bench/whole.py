"""Small transformers models with random weights, called as a first-time user calls them, beside transformers' sdpa."""

import contextlib
import functools
import statistics
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attentile.compat import sdpa
from attentile.compat import transformers as adapter
from attentile.tools import hub, timing
from attentile.tools.bench.model import LLAMA, TOLERANCES
from attentile.tools.bench.settings import Settings
from attentile.tools.bench.steps import Row, SuiteStep
from attentile.tools.workload import DTYPES

_NEW_TOKENS = 16
_BASE = {"num_hidden_layers": 12, "hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12}
_CONFIGS = {"llama": LLAMA, "bert": _BASE | {"vocab_size": 30522}, "vit": _BASE}
_CPU_SHARE = 4  # a CPU takes this part of each size in a configuration, and twice as small a part of a batch
_ADAPTED = "SDPA adapter"

_Inputs = Mapping[str, Tensor]


def _generate(model: Any, inputs: _Inputs) -> None:
    lengths = {"max_new_tokens": _NEW_TOKENS, "min_new_tokens": _NEW_TOKENS}
    model.generate(**inputs, **lengths, do_sample=False, pad_token_id=0)


def _train(model: Any, inputs: _Inputs) -> None:
    model.zero_grad()
    model(**inputs)[0].float().square().mean().backward()


@torch.no_grad()
def _embed(model: Any, inputs: _Inputs) -> None:
    model(**inputs)


class Job(NamedTuple):
    kind: str  # of model
    run: Callable[[Any, _Inputs], None]
    batch: int
    length: int = 0  # of a text
    dtype: str = "bf16"


JOBS = {
    "Llama, generating for one": Job("llama", _generate, 1, 200),
    "Llama, generating for several": Job("llama", _generate, 16, 500),
    "Llama, training": Job("llama", _train, 4, 512),
    "BERT, embedding": Job("bert", _embed, 8, 64),
    "BERT, training": Job("bert", _train, 32, 128),
    "BERT, training on long texts": Job("bert", _train, 32, 512, "fp32"),
    "ViT, training": Job("vit", _train, 64, dtype="fp32"),
}


def steps(settings: Settings, device: torch.device) -> Iterator[SuiteStep]:
    speed_ups: list[dict[str, float]] = []

    def step(name: str, job: Job) -> list[Row]:
        row, ratios = _measure(name, job, settings.rounds, device)
        speed_ups.append(ratios)
        return [row]

    def summary() -> Iterator[Row]:
        for label, reduce in (("geometric mean", statistics.geometric_mean), ("worst", min)) if speed_ups else ():
            yield Row(label, {name: reduce([x[name] for x in speed_ups]) for name in speed_ups[0]})

    for name, job in JOBS.items():
        if device.type == "cpu":
            batch = max(job.batch // (2 * _CPU_SHARE), min(job.batch, 2))
            job = job._replace(batch=batch, dtype=job.dtype if job.dtype in settings.dtypes else settings.dtypes[0])
        yield SuiteStep(name, functools.partial(step, name, job))
    yield SuiteStep("summary", summary)


def _measure(name: str, job: Job, rounds: int, device: torch.device) -> tuple[Row, dict[str, float]]:
    """Contenders take turns on one model. Its hidden states are compared first, without dropout."""
    model, inputs = _build(job, device)
    names = ["attentile", "sdpa", *([_ADAPTED] if device.type == "cpu" else [])]
    states = {}
    for who in names:
        with _using(model, who):
            with torch.no_grad():
                hidden = model.eval().base_model(**inputs)[0].float()
            states[who] = hidden[inputs["attention_mask"].bool()] if job.length else hidden
            for _ in range(2):
                job.run(model.train(job.run is _train), inputs)

    def turn(who: str) -> float:
        with _using(model, who):
            return timing.fastest(lambda: job.run(model, inputs), device, 1)

    seconds = timing.take_turns(names, turn, 3 * rounds)
    difference = max(float((x - states["sdpa"]).norm() / states["sdpa"].norm()) for x in states.values())
    ratios = {f"{who}'s speed-up": seconds["sdpa"] / seconds[who] for who in reversed(names) if who != "sdpa"}
    figures = {"results differ by": difference, "ms": seconds["attentile"] * 1e3, "sdpa's ms": seconds["sdpa"] * 1e3}
    label = f"{name}, {job.dtype}, {job.batch} x {job.length}".removesuffix(" x 0")
    agree = difference <= TOLERANCES[model.dtype]
    return Row(label, figures | ratios, failure=None if agree else "its results differ from sdpa's"), ratios


def _build(job: Job, device: torch.device) -> tuple[Any, _Inputs]:
    """In a batch, up to half of each text is padding on the left."""
    transformers, share = hub.transformers(), _CPU_SHARE if device.type == "cpu" else 1
    adapter.register()
    config = transformers.AutoConfig.for_model(job.kind, **{x: size // share for x, size in _CONFIGS[job.kind].items()})
    auto = transformers.AutoModelForCausalLM if job.run is _generate else transformers.AutoModel
    torch.manual_seed(0)
    with device:
        model = auto.from_config(config, dtype=DTYPES[job.dtype])
        if not job.length:
            shape = job.batch, config.num_channels, config.image_size, config.image_size
            return model, {"pixel_values": torch.randn(shape, dtype=model.dtype)}
        real = torch.arange(job.length) >= torch.randint(job.length // 2, (job.batch, 1)) * (job.batch > 1)
        return model, {"input_ids": torch.randint(5, config.vocab_size, real.shape), "attention_mask": real.long()}


def _using(model: Any, who: str) -> contextlib.AbstractContextManager[Any]:
    model.set_attn_implementation(adapter.NAME if who == "attentile" else "sdpa")
    return sdpa.activate() if who == _ADAPTED else contextlib.nullcontext()
