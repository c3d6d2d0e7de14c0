"""The serving suite: the kinds of step that a server runs, each beside the machine's limit for it.

The limit is the longer of reading each distinct key and value once, and of doing the products, at the rates that a sum
and a matrix product reach in the same run. As in the decode suite, calls rotate over copies of the pool.
"""

import dataclasses
import functools
import importlib
import importlib.util
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

import attentile
from attentile.front.problem import FP8
from attentile.tools import contest, reference, timing
from attentile.tools.bench import decode
from attentile.tools.bench.settings import Settings
from attentile.tools.bench.steps import SuiteStep
from attentile.tools.contenders import PACKAGES
from attentile.tools.workload import DTYPES

_USUAL_KEYS = 4096  # what --lengths replaces; the other lengths change in proportion
_LATENT_DIM, _LATENT_VALUES = 576, 512


@dataclass(frozen=True)
class _Step:
    keys: tuple[int, ...]  # each sequence's own, the new ones included
    queries: int = 1
    chunk: int = 0  # the queries of the first sequence, if it has more than the others
    heads: int = 32
    kv_heads: int = 8
    dim: int = 128
    shared: int = 0  # the keys of a prefix whose pages all sequences hold
    window: int = 0
    page: int = 16
    fp8: bool = False

    @property
    def latent(self) -> bool:
        return self.dim == _LATENT_DIM

    @property
    def counts(self) -> list[int]:
        return [self.chunk or self.queries, *[self.queries] * (len(self.keys) - 1)]

    def resized(self, batch: float, length: float) -> "_Step":
        keys = self.keys[: max(round(len(self.keys) * batch), 2)]
        keys = tuple(max(round(x * length), self.queries) for x in keys)
        shared = round(self.shared * length / self.page) * self.page
        return dataclasses.replace(self, keys=keys, chunk=round(self.chunk * length), shared=shared)

    def flops(self) -> float:
        scores = 0
        for count, own in zip(self.counts, self.keys, strict=True):
            scores += sum(min(self.shared + own - n, self.window or self.shared + own) for n in range(count))
        return 2.0 * scores * self.heads * (self.dim + (_LATENT_VALUES if self.latent else self.dim))

    def bytes(self, dtype: str) -> int:
        keys = self.shared + sum(min(x, self.window + self.queries - 1 if self.window else x) for x in self.keys)
        return keys * self.kv_heads * self.dim * (1 if self.latent else 2) * (1 if self.fp8 else DTYPES[dtype].itemsize)


_MLA = _Step((4096,) * 128, heads=16, kv_heads=1, dim=_LATENT_DIM, page=64)
_STEPS = {
    "ragged": _Step(tuple(round(128 * 128 ** (n * 37 % 96 / 95)) for n in range(96))),  # evenly on a log scale
    "few sequences": _Step((2048,) * 8),
    "short sequences": _Step((512,) * 256),
    "one rank of eight": _Step((4096,) * 64, heads=8, kv_heads=1),
    "dim 64": _Step((4096,) * 64, heads=64, dim=64),
    "dim 64, window 128": _Step((4096,) * 256, heads=64, dim=64, window=128),
    "dim 256": _Step((4096,) * 64, heads=16, kv_heads=2, dim=256),
    "fp8 pages": _Step((4096,) * 64, fp8=True),
    "4 drafts": _Step((4096,) * 64, 4),
    "16 drafts": _Step((4096,) * 32, 16, heads=64),
    "64 new tokens": _Step((4096,) * 16, 64),
    "a chunk beside decodes": _Step((8192, *(4096,) * 63), chunk=1024),
    "a shared prefix": _Step((256,) * 64, shared=4096),
    "a long shared prefix": _Step((512,) * 128, shared=32768),
    "mla, 16 heads": _MLA,
    "mla, 128 heads": dataclasses.replace(_MLA, queries=2, heads=128),
    "mla, fp8 pages": dataclasses.replace(_MLA, fp8=True),
}


class _Batch(NamedTuple):
    step: _Step
    q: Tensor  # packed
    k: Tensor
    v: Tensor
    table: Tensor
    lengths: Tensor
    offsets: Tensor

    def copy(self) -> "_Batch":
        k = self.k.clone()
        return self._replace(k=k, v=k[..., :_LATENT_VALUES] if self.step.latent else self.v.clone())

    @property
    def by_sequence(self) -> Tensor:
        return torch.unflatten(self.q, 0, (len(self.table), -1))


_Reader = Callable[[_Batch], Callable[[], Tensor]]


def steps(settings: Settings, device: torch.device) -> Iterator[SuiteStep]:
    on_gpu = device.type == "cuda"
    length = settings.lengths[0] if settings.lengths else _USUAL_KEYS if on_gpu else _USUAL_KEYS // 4
    for dtype in settings.dtypes:
        rates = functools.cache(functools.partial(_rates, dtype, settings.rounds, device))
        for name, full in _STEPS.items():
            step = full.resized(1 if on_gpu else 1 / 16, length / _USUAL_KEYS)
            measure = functools.partial(_measure, name, step, dtype, rates, settings, device)
            compiling = functools.partial(_compile, step.resized(0, 1), dtype, settings, device)
            yield SuiteStep(f"{name}, {dtype}", measure, [compiling])


def _rates(dtype: str, rounds: int, device: torch.device) -> tuple[float, float]:
    """Bytes read, and operations, a second."""
    words, side = (1 << 29, 8192) if device.type == "cuda" else (1 << 26, 1024)
    x, matrix = torch.ones(words, device=device), torch.randn(side, side, dtype=DTYPES[dtype], device=device)
    calls: dict[str, timing.Call] = {"read": x.sum, "product": lambda: matrix @ matrix}
    for call in calls.values():
        call()
    seconds = timing.race(calls, device, rounds)
    return x.nbytes / seconds["read"], 2 * side**3 / seconds["product"]


def _compile(step: _Step, dtype: str, settings: Settings, device: torch.device) -> None:
    _ours(settings, _draw(step, dtype, device))()


def _measure(
    name: str,
    step: _Step,
    dtype: str,
    rates: Callable[[], tuple[float, float]],
    settings: Settings,
    device: torch.device,
) -> Iterator[contest.Cell]:
    (bandwidth, peak), batch = rates(), _draw(step, dtype, device)
    flops, size = step.flops(), step.bytes(dtype)
    pools = [batch, *(batch.copy() for _ in range(min(decode.ROTATED_BYTES // size, 9)))]
    calls = max(len(pools), 4) if device.type == "cuda" else len(pools)
    readers: dict[str, _Reader] = {"attentile": functools.partial(_ours, settings)}
    if not step.fp8 and step.latent and device.type == "cuda" and importlib.util.find_spec("flash_mla"):
        readers["flash-mla"] = _flash_mla
    elif not step.fp8 and not step.latent and "flash-attn-3" in settings.peers:
        readers["flash-attn-3"] = _flash_attn_3

    def runner(label: str) -> contest.Runner:
        def prepare() -> timing.Call:
            return decode.in_turn([readers[label](x) for x in pools], calls, device)

        check = functools.partial(_check, batch, dtype)
        return contest.Runner(label, prepare, check, calls * flops, calls * size, ours=label == "attentile")

    with attentile.explain() as report:
        readers["attentile"](batch)()
    entries = contest.race(list(map(runner, readers)), device, settings.rounds)
    for entry in entries:
        entry.seconds = entry.seconds and entry.seconds / calls
    least = max(size / bandwidth, flops / peak)
    entries.insert(1, contest.Entry("limit", False, None, least, flops / least / 1e12, size / least / 1e9))
    yield contest.Cell(name, dtype, "forward", report.rows[0].kind.backend, entries, memory_bound=True)


def _draw(step: _Step, dtype: str, device: torch.device) -> _Batch:
    """Pages are shuffled."""
    own, common = [-(-x // step.page) for x in step.keys], step.shared // step.page
    order = torch.randperm(common + sum(own), generator=torch.Generator().manual_seed(0)).int()
    rows = [torch.cat([order[:common], x]) for x in torch.split(order[common:], own)]
    table = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).to(device)
    sizes = [step.shared + x for x in step.keys], [0, *itertools.accumulate(step.counts)]
    lengths, offsets = (torch.tensor(x, dtype=torch.int32, device=device) for x in sizes)
    options: dict[str, Any] = {"generator": torch.Generator(device).manual_seed(0), "device": device}
    q = torch.randn(sum(step.counts), step.heads, step.dim, dtype=DTYPES[dtype], **options)

    def pages() -> Tensor:
        x = torch.randn(len(order), step.page, step.kv_heads, step.dim, dtype=q.dtype, **options)
        return x.to(FP8) if step.fp8 else x

    k = pages()
    return _Batch(step, q, k, k[..., :_LATENT_VALUES] if step.latent else pages(), table, lengths, offsets)


def _ours(settings: Settings, batch: _Batch) -> Callable[[], Tensor]:
    step, q, *layout, offsets = batch
    options: dict[str, Any] = {"causal": True, "deterministic": settings.deterministic, "backend": settings.backend}
    options |= {
        "window": (step.window - 1, 0) if step.window else None,
        "cu_seqlens_q": offsets if step.chunk else None,
    }
    options["shared_prefixes"] = step.shared > 0
    return functools.partial(attentile.attention_paged, q if step.chunk else batch.by_sequence, *layout, **options)


def _flash_attn_3(batch: _Batch) -> Callable[[], Tensor]:
    step, q, k, v, table, lengths, offsets = batch
    attend = importlib.import_module(PACKAGES["flash-attn-3"]).flash_attn_with_kvcache
    layout = {"page_table": table, "cache_seqlens": lengths, "cu_seqlens_q": offsets, "max_seqlen_q": max(step.counts)}
    return functools.partial(attend, q, k, v, **layout, causal=True, window_size=(step.window - 1, -1))


def _flash_mla(batch: _Batch) -> Callable[[], Tensor]:
    """It plans at its first call, as it would once for all of a model's layers."""
    peer = importlib.import_module("flash_mla")
    arguments = batch.by_sequence, batch.k, batch.table, batch.lengths, _LATENT_VALUES, *peer.get_mla_metadata()

    def call() -> Tensor:
        return peer.flash_mla_with_kvcache(*arguments, causal=True)[0]  # type: ignore[no-any-return]

    call()
    return call


def _check(batch: _Batch, dtype: str, out: Tensor) -> float:
    """The largest relative error in the first and the last query of some sequences, against float64."""
    step, q, k, v, table, lengths, offsets = batch
    ours, errors = out.reshape(len(q), step.kv_heads, -1, v.shape[3]), []
    for b in {0, len(table) // 2, len(table) - 1}:
        start, stop = offsets[b : b + 2].tolist()
        for row in {start, stop - 1}:
            end = int(lengths[b]) - (stop - 1 - row)
            seen = slice(max(end - (step.window or end), 0), end)
            keys, values = (x.index_select(0, table[b]).flatten(0, 1)[seen].double() for x in (k, v))
            grouped = q[row].double().view(step.kv_heads, -1, step.dim) * step.dim**-0.5
            expected = (grouped @ keys.permute(1, 2, 0)).softmax(2) @ values.transpose(0, 1)
            errors.append((ours[row] - expected).norm() / expected.norm())
    out.fill_(torch.nan)  # the next contender may get this memory
    return reference.accept("out", torch.stack(errors).max().item(), dtype)
