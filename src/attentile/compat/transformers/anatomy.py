"""What a model and its layers are made of, read from their classes and not from a list of model names."""

import dis
import functools
import inspect
import re
import sys
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import nn

_POSITION_TABLE = re.compile(r"pos(ition(al)?)?s?_?(emb|enc)|embed_pos|wpe")
_N_GRAMS = re.compile(r"hash|n_?gram")
_POOLS = re.compile(r"pool|compress|block")
_CACHE_ARGUMENT = re.compile(r"cache|cache_params|past_key_values?")

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _remembered(function: _Function) -> _Function:
    """`functools.cache`, for which mypy takes no class of modules as a key."""
    return cast(_Function, functools.cache(function))


class Anatomy(NamedTuple):
    """Of one model, without the models inside it, such as its vision tower."""

    stack: bool  # whether the text runs through layers of its own, and not just through another model
    attends: bool  # whether any of those calls transformers' attention interface
    position_table: bool  # whether it adds a vector for each position, so that it matters where a document lies
    first_position: int
    mixers: tuple[str, ...]  # the names of modules that may carry one token into the next without attention
    hashes: bool  # whether it looks up embeddings for runs of tokens, outside any of the `mixers`
    scaled_from: int | None  # the index in a row from which it scales queries, whatever their `position_ids`


def of(model: nn.Module) -> Anatomy:
    """Loading calls this first, so that torch.compile finds the answer ready."""
    if not hasattr(model, "_attentile_anatomy"):
        model.__dict__["_attentile_anatomy"] = torch.compiler.disable(_examine)(model)  # type: ignore[no-untyped-call]
    found: Anatomy = model._attentile_anatomy  # type: ignore[assignment]
    return found


def _examine(model: nn.Module) -> Anatomy:
    from transformers import PreTrainedModel

    inner = {name: x for name, x in model.named_modules() if name and isinstance(x, PreTrainedModel)}
    prefixes = tuple(f"{name}." for name in inner)
    own = {name: x for name, x in model.named_modules() if name and not f"{name}.".startswith(prefixes)}
    attends = any(calls_interface(type(x)) for x in own.values())
    embeds = any(isinstance(x, nn.Embedding) for x in own.values())
    stack = (attends and embeds) or not any("input_ids" in arguments(type(x)) for x in inner.values())

    tables = [x for name, x in own.items() if _POSITION_TABLE.search(name) and not _is_relative(name, x)]
    weights = [name for name, _ in model.named_parameters() if not name.startswith(prefixes)]
    position_table = bool(tables) or any(_POSITION_TABLE.search(name.rpartition(".")[2]) for name in weights)
    # RoBERTa and its kin keep the rows of the table up to `padding_idx` for padding.
    reserved = [x.padding_idx + 1 for x in tables if isinstance(getattr(x, "padding_idx", None), int)]
    mixers = tuple(name for name, x in own.items() if _mixes_tokens(x))
    lookups = [name for name, x in own.items() if isinstance(x, nn.Embedding) and _N_GRAMS.search(name)]
    hashes = any(not name.startswith(mixers) for name in lookups)
    tuned = [x for x in own.values() if getattr(x, "attn_temperature_tuning", False) and not x.use_rope]
    scaled_from = min((int(x.floor_scale) - 1 for x in tuned), default=None)
    return Anatomy(stack, attends, position_table, max(reserved, default=0), mixers, hashes, scaled_from)


def _is_relative(name: str, module: nn.Module) -> bool:
    return bool(re.search("rel|rotary|rope", f"{name} {type(module).__name__}".lower()))


def _mixes_tokens(module: nn.Module) -> bool:
    """In a model that generates, whatever looks at earlier tokens must read them from the cache."""
    if any(map(_slides, module.children())) or getattr(module, "trigram_input", False):  # as in MobileBERT
        return True
    looks_back = _reads_cache(type(module)) or _ranks_keys(type(module))
    if not looks_back or any(calls_interface(type(x)) for x in module.modules()):
        return False
    if _ranks_under_the_mask(module):
        return False
    return not any(_reads_cache(type(x)) for x in module.modules() if x is not module)  # or the inner one is the mixer


def _ranks_keys(kind: type[nn.Module]) -> bool:
    """Whether it is an indexer. One that is handed its layer's keys has no need of the cache."""
    return kind.__name__.endswith("Indexer") and any("key" in name for name in arguments(kind))


def _ranks_under_the_mask(module: nn.Module) -> bool:
    """Whether it is an indexer that masks a score for each key and takes the best, and so stays within a document.

    One that pools its keys would pool across documents. So would one that knows only which tokens are padding.
    """
    names = inspect.unwrap(type(module).forward).__code__.co_names
    if not {"update_indexer", "masked_fill", "topk"} <= set(names) or any(map(_POOLS.search, (*names, *vars(module)))):
        return False
    return "attention_mask" in arguments(type(module))


def _slides(module: nn.Module) -> bool:
    """A convolution whose steps do not overlap cuts an image into patches."""
    if isinstance(module, (nn.Conv1d, nn.Conv2d)):
        return module.kernel_size != module.stride
    return isinstance(module, (nn.RNNBase, nn.AvgPool1d, nn.MaxPool1d))


@_remembered
def _reads_cache(kind: type[nn.Module]) -> bool:
    """Some modules have the argument and never look at it."""
    if not any(_CACHE_ARGUMENT.fullmatch(name) for name in arguments(kind)):
        return False
    steps = dis.get_instructions(inspect.unwrap(kind.forward))
    return any(x.opname.startswith(("LOAD", "MAKE_CELL")) and _CACHE_ARGUMENT.search(str(x.argval)) for x in steps)


def has_attention_of_its_own(model: nn.Module) -> bool:
    """Whether it has attention layers, and nothing in it could reach transformers' attention interface."""
    from transformers import AttentionInterface

    kinds = {type(x) for x in model.modules()}
    in_sight = (x for name in {x.__module__ for x in kinds} for x in namespace(name).values())
    if any(map(calls_interface, kinds)) or any(issubclass(type(x), AttentionInterface) for x in in_sight):
        return False
    return any(re.search("Attention|Attn", x.__name__) for x in kinds)


def namespace(module_name: str) -> dict[str, Any]:
    return dict(getattr(sys.modules.get(module_name), "__dict__", {}))


@_remembered
def arguments(kind: type[nn.Module]) -> tuple[str, ...]:
    """The names of the arguments of its `forward`, after `self`."""
    return tuple(inspect.signature(kind.forward).parameters)[1:]


@_remembered
def calls_interface(kind: type[nn.Module]) -> bool:
    return any("ALL_ATTENTION_FUNCTIONS" in x.__code__.co_names for x in _methods(kind))


def _methods(kind: type[nn.Module]) -> Iterator[Any]:
    for base in kind.__mro__:
        if base.__module__.startswith("torch.") or base.__module__ == "transformers.modeling_utils":
            continue
        functions = (inspect.unwrap(x) for x in vars(base).values() if inspect.isfunction(x))
        yield from filter(inspect.isfunction, functions)


def means_keyword(kind: type[nn.Module], name: str) -> bool:
    """Whether a layer may mean something by a keyword, or only passes it on, as models do with all that they get."""
    return not calls_interface(kind) or name in _spelt_out(kind)


@_remembered
def _spelt_out(kind: type[nn.Module]) -> frozenset[str]:
    """The keywords and strings in a layer's code, and the arguments of the eager attention that it falls back on."""
    words: set[str] = set()
    for method in _methods(kind):
        if "ALL_ATTENTION_FUNCTIONS" not in method.__code__.co_names:
            continue
        words.update(_strings(method.__code__))
        for name in method.__code__.co_names:
            function = method.__globals__.get(name)
            if inspect.isfunction(function) and re.search("attention|attn|eager", name):
                words.update(inspect.signature(function).parameters, _strings(inspect.unwrap(function).__code__))
    return frozenset(words)


def _strings(constant: object) -> Iterator[str]:
    if isinstance(constant, str):
        yield constant
    elif isinstance(constant, (CodeType, tuple, frozenset)):
        for x in constant.co_consts if isinstance(constant, CodeType) else constant:
            yield from _strings(x)


def means_is_causal(kind: type[nn.Module]) -> bool:
    """Whether a layer's `is_causal` can be believed.

    Eager attention never reads it. So nothing has tested it in those of transformers' models that offer no other.
    """
    return _offers_more_than_eager(kind.__module__)


@_remembered
def _offers_more_than_eager(module_name: str) -> bool:
    if not module_name.startswith("transformers.models."):
        return True
    models = [x for x in namespace(module_name).values() if isinstance(x, type) and x.__module__ == module_name]
    return any(getattr(x, flag, False) for x in models for flag in ("_supports_sdpa", "_supports_flash_attn"))
