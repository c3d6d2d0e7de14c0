"""Holds one architecture on attentile to eager attention. Each check ends in a verdict and its reason."""

import contextlib
import functools
import inspect
import re
import time
import unittest.mock
from collections.abc import Callable
from typing import NamedTuple

import sweep_inputs
import sweep_models
import torch
import transformers
from sweep_inputs import LENGTH
from torch.utils._pytree import tree_leaves, tree_map_only

import attentile

EQUAL, QUALIFIED, REFUSED = "equal", "equal by a second yardstick", "refused"
UNTRIED, UNBUILT = "not tried", "could not be built"
DIFFERENT, CRASHED, OVERCAUTIOUS = "different", "crashed", "refused, though sdpa runs it"
FAULTS = (DIFFERENT, CRASHED, OVERCAUTIOUS)

# Of the largest element. Rounding stays below a tenth of this, and one wrong key in a row is far above it.
_TOLERANCE = 1e-3
_DOCUMENTS = [(5, 3, 6), (1, 1, 12)]
_STEPS = 4
_MAX_SECONDS = 3  # of the processor, for one forward pass


class Untried(Exception):
    """A check does not apply to a model."""


class TooSlow(Untried):
    """So would any larger configuration be."""


class Trial(NamedTuple):
    run: Callable  # takes a model, and gives a list of tensors
    expected: list | None = None  # None: what `run` gives on eager attention
    second: tuple | None = None  # a second yardstick
    for_sdpa: Callable | None = None  # in place of `run`, to see whether a refusal is needless


def one_line(error):
    text = " ".join(str(error).split())
    return (text if isinstance(error, Untried) else f"{type(error).__name__}: {text}")[:400]


class Subject:
    """One architecture, on each attention, with inputs that it runs on."""

    def __init__(self, name):
        attentile.compat.transformers.register()
        self.name, self.alone, errors = name, {}, []
        for make in sweep_models.configs(name):
            try:
                self.config = make()
                self.eager = sweep_models.build(name, self.config, "eager")
                self.inputs = self._first_that_runs(sweep_inputs.candidates(self.eager))
                return
            except TooSlow:
                raise
            except Exception as error:
                errors.append(error)
        raise Untried(one_line(errors[0]))

    def _first_that_runs(self, candidates):
        errors = [Untried("no input is known for it")]
        for inputs in candidates:
            try:
                start = time.process_time()
                with torch.no_grad():
                    found = outputs(self.eager, inputs)
                if time.process_time() - start > _MAX_SECONDS:
                    raise TooSlow("it does not shrink enough to run quickly")
                if found and not any(x.isnan().any() for x in found):
                    return inputs
                errors.append(Untried("its outputs are NaN, or it has none"))
            except TooSlow:
                raise
            except Exception as error:
                errors.append(error)
        raise Untried(" / ".join(dict.fromkeys(one_line(x)[:130] for x in errors[1:] or errors)))

    @functools.cached_property
    def ours(self):
        return sweep_models.build(self.name, self.config, "attentile", self.eager.state_dict())

    @functools.cached_property
    def sdpa(self):
        return sweep_models.build(self.name, self.config, "sdpa", self.eager.state_dict())

    @functools.cached_property
    def illustrated(self):
        try:
            return self._first_that_runs(sweep_inputs.illustrated(self.eager))
        except Exception as error:
            raise Untried(one_line(error)) from error

    @functools.cached_property
    def by_token(self):
        """Which of the outputs is the first with a row for each token."""
        for index, x in enumerate(outputs(self.eager, self.inputs)):
            if x.dim() == 3 and x.shape[:2] == self.inputs["input_ids"].shape:
                return index
        raise Untried("it has no output for each token")

    def takes(self, argument):
        return argument in inspect.signature(self.eager.forward).parameters

    def judge(self, check):
        """The verdict on one of `CHECKS`, and its reason."""
        try:
            trial = check(self)
            expected = trial.run(self.eager) if trial.expected is None else trial.expected
        except Exception as error:
            return UNTRIED, one_line(error)
        try:
            ours = trial.run(self.ours)
        except NotImplementedError as error:
            cause = re.sub(r'^attn_implementation="attentile" does not support |\. Use .*', "", str(error), flags=re.S)
            return OVERCAUTIOUS if self._sdpa_serves(trial) else REFUSED, cause
        except Exception as error:
            try:
                trial.run(self.eager)
            except Exception:
                return UNTRIED, f"it fails on eager attention too: {one_line(error)}"
            return CRASHED, one_line(error)
        gap = distance(ours, expected)
        if gap > _TOLERANCE and trial.second is not None:
            with contextlib.suppress(Exception), trial.second[1](self):
                if distance(ours, trial.run(self.eager)) <= _TOLERANCE:
                    return QUALIFIED, trial.second[0]
        if gap > _TOLERANCE and trial.expected is None:
            with contextlib.suppress(Exception):
                exact = _in_float64(trial, self.eager)
                unstable = distance(expected, exact) > _TOLERANCE / 10
                if unstable and distance(_in_float64(trial, self.ours), exact) <= _TOLERANCE / 1000:
                    return QUALIFIED, "eager attention with both in float64, where its own fp32 result is unstable"
        if any(x.isnan().any() for x in expected):
            return UNTRIED, "eager attention gives NaN"
        return EQUAL if gap <= _TOLERANCE else DIFFERENT, f"{gap:.1e}"

    def _sdpa_serves(self, trial):
        """Whether it runs through the attention interface. With documents or requests, it must keep them apart too."""
        interface, calls = transformers.AttentionInterface, []
        attend = interface()["sdpa"]
        interface.register("sdpa", lambda *args, **kwargs: calls.append(1) or attend(*args, **kwargs))
        try:
            result = (trial.for_sdpa or trial.run)(self.sdpa)
            return bool(calls) and (trial.expected is None or distance(result, trial.expected) <= _TOLERANCE)
        except Exception:
            return False
        finally:
            interface.register("sdpa", attend)


def distance(ours, expected):
    """The largest difference in any tensor, relative to that tensor's largest element."""
    if [x.shape for x in ours] != [x.shape for x in expected]:
        return torch.inf
    gaps = [0.0]
    for x, y in zip(ours, expected, strict=True):
        known = ~y.isinf()  # generation bans tokens by a logit of -inf
        if known.any():
            gap = (x - y)[known].abs().max() / y[known].abs().max().clamp(min=1e-6)
            gaps.append(gap.nan_to_num(torch.inf).item())
    return max(gaps)


def _in_float64(trial, model):
    def widen(_, args, kwargs):
        return tree_map_only(torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, (args, kwargs))

    torch.set_default_dtype(torch.float64)
    try:
        with model.register_forward_pre_hook(widen, with_kwargs=True):
            return trial.run(model.double())
    finally:
        torch.set_default_dtype(torch.float32)
        model.float()


def _mended_eager_attention(subject):
    """Eager attention adds a boolean mask to its scores, and gives an average or NaN to a query that sees no key.

    It also ignores `is_causal`, on which a model that offers sdpa may rely in place of a mask.
    """
    get = transformers.AttentionInterface.get_interface

    def get_interface(self, name, default):
        def attend(module, query, key, value, attention_mask, **kwargs):
            mask, flag = attention_mask, kwargs.get("is_causal", getattr(module, "is_causal", False))
            if mask is None and flag and subject.eager._supports_sdpa and query.shape[2] == key.shape[2]:
                mask = torch.ones(1, 1, key.shape[2], key.shape[2], dtype=torch.bool).tril()
            if mask is None:
                return default(module, query, key, value, None, **kwargs)
            mask = mask.float().log() if mask.dtype == torch.bool else mask
            sees = (mask > -1e30).any(3, keepdim=True)
            out, weights = default(module, query, key, value, mask.where(sees, 0), **kwargs)
            return out * sees.transpose(1, 2), weights

        return attend if name == "eager" else get(self, name, default)

    return unittest.mock.patch.object(transformers.AttentionInterface, "get_interface", get_interface)


# Where eager attention is itself at fault, a second yardstick: what it is, and the context in which eager gives it.
_MENDED = (
    "eager attention that, like sdpa, masks by booleans or is_causal, and gives zeros to a query that sees no key",
    _mended_eager_attention,
)
_PAGES = ("eager attention's generate_batch, where that differs from the model's forward pass", contextlib.nullcontext)


def outputs(model, inputs, real=None):
    """The model's float outputs. Those with a row for each token keep the `real` ones."""
    torch.manual_seed(0)
    result = model(**inputs)
    if isinstance(result, dict):  # some models return eager's probabilities unasked
        result = [x for name, x in result.items() if "attentions" not in name]
    found = [x for x in tree_leaves(result) if torch.is_tensor(x) and x.is_floating_point()]

    return [x[real] if real is not None and x.shape[:2] == real.shape else x for x in found]


def with_gradients(model, found):
    """`found`, and the gradient of all the parameters as one vector."""
    parameters = [x for x in model.parameters() if x.requires_grad]
    loss = sum(x.nan_to_num(0, 0, 0).sin().sum() for x in found)
    gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
    return [*(x.detach() for x in found), torch.cat([x.flatten() for x in gradients])]


@contextlib.contextmanager
def _training(model):
    """With gradient checkpointing, which runs each layer again after the model's forward pass has ended."""
    buffers = {name: x.clone() for name, x in model.named_buffers()}
    with contextlib.suppress(ValueError):
        model.gradient_checkpointing_enable()
    try:
        # At a kink, rounding alone changes the gradient. These are the ones that no configuration chooses.
        with unittest.mock.patch("torch.nn.functional.relu", lambda x, inplace=False: torch.nn.functional.gelu(x)):
            yield model.train()
    finally:
        model.eval()
        for name, x in model.named_buffers():  # such as a batch norm's statistics
            if name in buffers and x.shape == buffers[name].shape:
                x.data.copy_(buffers[name])


def _padded(subject, side):
    """The inputs with padding masks, and the tokens that are no padding, if the outputs are those of tokens."""
    inputs = dict(subject.inputs)
    text = inputs.get("input_ids", inputs.get("inputs_embeds"))
    sound = inputs.get("input_features", inputs.get("input_values"))
    if not subject.takes("attention_mask") or (text is None and (sound is None or side == "left")):
        raise Untried("it takes no such padding")

    def mask(length):
        real = torch.arange(length) < torch.tensor([[length], [length * 4 // 5]])
        return real.flip(1) if side == "left" else real

    inputs["attention_mask"] = mask(LENGTH if text is not None else 64 if 64 in sound.shape else sound.shape[-1]).long()
    if "decoder_input_ids" in inputs:
        inputs["decoder_attention_mask"] = mask(LENGTH).long()
    return inputs, mask(LENGTH) if text is not None or "decoder_input_ids" in inputs else None


def whole(subject):
    return Trial(torch.no_grad()(lambda model: outputs(model, subject.inputs)), second=_MENDED)


def padding(subject, side):
    inputs, real = _padded(subject, side)
    return Trial(torch.no_grad()(lambda model: outputs(model, inputs, real)), second=_MENDED)


def backward(subject):
    try:
        inputs, real = _padded(subject, "right")
    except Untried:
        inputs, real = subject.inputs, None
    if set(inputs) == {"input_ids", "attention_mask"} and subject.eager.can_generate() and subject.takes("labels"):
        labelled = inputs | {"labels": inputs["input_ids"].where(real, -100)}  # so that attentile skips the padding
        with contextlib.suppress(Exception), torch.no_grad():
            subject.eager(**labelled)
            inputs = labelled

    def run(model):
        with _training(model):
            return with_gradients(model, outputs(model, inputs, real))

    return Trial(run, second=_MENDED)


def image(subject):
    inputs = subject.illustrated
    return Trial(lambda model: with_gradients(model, outputs(model, inputs)))


def _marks(rows):
    """Each way to say that the rows of a batch hold documents of these lengths."""
    positions = torch.stack([torch.cat([torch.arange(x) for x in row]) for row in rows])
    ids = (positions == 0).cumsum(1)
    lengths = [x for row in rows for x in row]
    offsets = torch.tensor([0, *lengths]).cumsum(0).int()
    flash = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "max_length_q": LENGTH, "max_length_k": LENGTH}
    return {
        "position_ids": {"position_ids": positions},
        "position_ids, no cache": {"position_ids": positions, "use_cache": False},
        "position_ids and a mask": {"position_ids": positions, "attention_mask": torch.ones_like(ids)},
        "cu_seq_lens": flash,
        "seq_idx": {"seq_idx": ids.int() - 1},
        "ids in the mask": {"attention_mask": ids},
        "every keyword": {"position_ids": positions, "seq_idx": ids.int() - 1, **flash},
        "a 4-d mask": {"position_ids": positions},
    }, ids


def _token_outputs(subject, model, inputs):
    return outputs(model, inputs)[subject.by_token].flatten(0, 1)


def _alone(subject, documents, positioned):
    """A document alone has the positions that it has when packed, if the caller gives any."""
    found = []
    for inputs in documents:
        positions = {"position_ids": torch.arange(inputs["input_ids"].shape[1])[None]} if positioned else {}
        mask = {"attention_mask": torch.ones_like(inputs["input_ids"])} if subject.takes("attention_mask") else {}
        found.append(_token_outputs(subject, subject.eager, inputs | positions | mask))
    return [torch.cat(found)]


def _apart(subject, ids):
    """A 4-d mask that lets each document see what it sees alone."""
    seen, attend = [], transformers.AttentionMaskInterface()["eager"]

    def record(**arguments):
        seen.append(attend(**arguments | {"allow_is_bidirectional_skip": False}))
        return seen[-1]

    transformers.AttentionMaskInterface.register("eager", record)
    try:
        subject.eager(input_ids=sweep_inputs.tokens(*ids.shape), attention_mask=torch.ones_like(ids))
    finally:
        transformers.AttentionMaskInterface.register("eager", attend)
    if not seen or any(not torch.equal(x, seen[0]) for x in seen):
        raise Untried("no one mask serves all its layers")
    return seen[0].masked_fill((ids[:, None, :, None] != ids[:, None, None, :]), torch.finfo(torch.float32).min)


def packing(subject, way, train=False):
    if "input_ids" not in subject.inputs:
        raise Untried("it takes no text")
    rows = _DOCUMENTS[:1] if way == "every keyword" else _DOCUMENTS  # one row, as the flattening collator gives
    marks, ids = _marks(rows)
    inputs = {name: x[: len(rows)] for name, x in subject.inputs.items()}
    documents = [
        {
            name: x[row : row + 1, ids[row] == n + 1] if "input_ids" in name else x[row : row + 1]
            for name, x in inputs.items()
        }
        for row, lengths in enumerate(rows)
        for n in range(len(lengths))
    ]
    packed = inputs | marks[way]
    if way == "a 4-d mask":
        packed["attention_mask"] = _apart(subject, ids)
    return _packed_run(subject, documents, packed, ids, train)


def packed_images(subject):
    first = subject.illustrated
    by_token = {name: x for name, x in first.items() if x.shape == first["input_ids"].shape}
    second = {name: x[:, -4:] for name, x in by_token.items()}
    marks, ids = _marks([(first["input_ids"].shape[1], 4)])
    packed = first | {name: torch.cat([x, second[name]], 1) for name, x in by_token.items()}
    return _packed_run(subject, [first, second], packed | marks["every keyword"], ids, False)


def _stable_topk(x, k, dim=-1, largest=True, sorted=True):
    """An indexer's scores often tie at 0. Which of those `topk` takes depends on where in the row a document lies."""
    return torch.return_types.topk([y.narrow(dim, 0, k) for y in x.sort(dim=dim, descending=largest, stable=True)])


def _packed_run(subject, documents, packed, ids, train):
    def finish(model, compute):
        with _training(model) if train else torch.no_grad(), unittest.mock.patch("torch.Tensor.topk", _stable_topk):
            return with_gradients(model, compute()) if train else compute()

    def run(model, inputs=packed):
        return finish(model, lambda: [_token_outputs(subject, model, inputs)])

    def for_sdpa(model):
        """sdpa gets the documents in a way that it cannot miss."""
        inputs = {name: x for name, x in packed.items() if not re.match("cu_seq|max_len|seq_idx|attention_mask", name)}
        inputs |= _marks([row.bincount()[1:].tolist() for row in ids])[0]["position_ids"]
        try:
            return run(model, inputs | {"attention_mask": _apart(subject, ids)})
        except Untried:
            return run(model, inputs | {"use_cache": False})

    key = ids.shape, "position_ids" in packed, train
    if key not in subject.alone:
        subject.alone[key] = finish(subject.eager, lambda: _alone(subject, documents, "position_ids" in packed))
    return Trial(run, subject.alone[key], for_sdpa=for_sdpa)


def _generated(model, inputs, **options):
    options |= {"max_new_tokens": _STEPS, "eos_token_id": None, "do_sample": False, "num_beams": 1, "pad_token_id": 0}
    if model.config.is_encoder_decoder:
        options["decoder_start_token_id"] = 1
    result = model.generate(**inputs, **options, output_logits=True, return_dict_in_generate=True)
    return [torch.stack(result.logits)]


def generation(subject, cache):
    if not subject.eager.can_generate():
        raise Untried("it does not generate")
    try:
        inputs = _padded(subject, "right" if "decoder_input_ids" in subject.inputs else "left")[0]
    except Untried:
        inputs = subject.inputs
    inputs = {name: x for name, x in inputs.items() if not name.startswith("decoder")}
    options = {"cache_implementation": "static", "disable_compile": True} if cache == "static" else {}
    return Trial(functools.partial(_generated, inputs=inputs, **options), second=_MENDED)


def image_generation(subject):
    return Trial(functools.partial(_generated, inputs=subject.illustrated))


def _generated_in_a_batch(model, prompts):
    """Each new token and its log probability. Steps of 8 tokens cut the prompts and mix them with decoding."""
    settings = transformers.GenerationConfig(max_new_tokens=_STEPS, do_sample=False, eos_token_id=-1)
    sizes = {"num_blocks": 32, "block_size": 8, "max_batch_tokens": 8}
    batching = transformers.ContinuousBatchingConfig(**sizes, return_logprobs=True)
    with contextlib.ExitStack() as stack:
        if transformers.__version__.startswith("5.17"):  # without psutil, it finds no memory at all on a CPU
            handler = transformers.generation.continuous_batching.cache.PagedAttentionMemoryHandler
            stack.enter_context(unittest.mock.patch.object(handler, "get_available_memory", lambda _: 1 << 28))
        results = model.generate_batch(prompts, settings, continuous_batching_config=batching, progress_bar=False)
    for error in filter(None, (x.error for x in results.values())):  # its thread hands on only an error's text
        raise (NotImplementedError if "attentile" in error else RuntimeError)(error)
    if len(results) != len(prompts):
        raise RuntimeError("generate_batch lost requests")
    return [torch.tensor(values).double() for x in results.values() for values in (x.generated_tokens, x.logprobs)]


@torch.no_grad()
def batch_generation(subject):
    if not subject.eager.can_generate() or list(subject.inputs) != ["input_ids"]:
        raise Untried("it does not generate from text alone")
    prompts = [sweep_inputs.tokens(length, seed=length).tolist() for length in (13, 3, 9)]
    expected = []
    for prompt in prompts:
        ids = torch.tensor([prompt])
        for _ in range(_STEPS):
            best = subject.eager(input_ids=ids, use_cache=False).logits[0, len(prompt) - 1 :].log_softmax(1).max(1)
            ids = torch.cat([ids, best.indices[None, -1:]], 1)
        expected += [best.indices.double(), best.values.double()]
    return Trial(functools.partial(_generated_in_a_batch, prompts=prompts), expected, _PAGES)


CHECKS = {
    "whole": whole,
    **{f"{side} padding": functools.partial(padding, side=side) for side in ("left", "right")},
    "backward": backward,
    "image": image,
    **{f"packed, {way}": functools.partial(packing, way=way) for way in _marks(_DOCUMENTS)[0]},
    "packed, backward": functools.partial(packing, way="position_ids", train=True),
    "packed, with an image": packed_images,
    **{f"generate, {cache} cache": functools.partial(generation, cache=cache) for cache in ("default", "static")},
    "generate, with an image": image_generation,
    "generate_batch": batch_generation,
}


def warm_up():
    """Runs every check on one model, so that forked processes inherit the imports and the loaded kernels."""
    subject = Subject("llama")
    for check in CHECKS.values():
        subject.judge(check)
