"""Checks the arguments of PagedCache's methods."""

import operator
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from torch import Tensor

from attentile.core.band import UNBOUNDED
from attentile.front import arguments
from attentile.front.arguments import Window, describe

Salt: TypeAlias = "str | bytes | int | tuple[Salt, ...] | None"


def count(name: str, value: int, least: int) -> int:
    if type(value) is not int and not arguments.is_integer(value):
        raise TypeError(f"{name} must be an int, got {describe(value)}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")
    return int(value)


def rolling_window(window: Window | None) -> tuple[int, int] | None:
    if window is None:
        return None
    left, right = arguments.reaches(window)
    if right != 0:
        raise ValueError(f"window must be (left, 0), since a cache holds no later tokens; got {window}")
    return None if left == UNBOUNDED else (left, 0)


def token_ids(name: str, tokens: Sequence[int] | Tensor, noun: str = "token ids") -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, tokens.tolist() if isinstance(tokens, Tensor) else tokens))
    except TypeError:
        raise TypeError(f"{name} must be a list or a 1-d tensor of {noun}, got {describe(tokens)}") from None


def node_lists(name: str, lists: Mapping[int, Sequence[int] | Tensor]) -> dict[int, tuple[int, ...]]:
    if not isinstance(lists, Mapping):
        raise TypeError(f"{name} must be a dict from sequences to lists of nodes, got {describe(lists)}")
    return {sequence: token_ids(f"each of {name}", nodes, "nodes") for sequence, nodes in lists.items()}


def salt_text(salt: Salt) -> str:
    """Equal for equal salts, and for no others. No subclass has a say in it, nor does any hash."""
    if salt is None:
        return ""
    if isinstance(salt, str):
        return str.__repr__(salt)
    if isinstance(salt, bytes):
        return bytes.__repr__(salt)
    if isinstance(salt, tuple):
        return f"({''.join(f'{salt_text(x)},' for x in salt)})"
    if arguments.is_integer(salt):
        return hex(salt)
    raise TypeError(f"salt must be a str, bytes, an int, None or a tuple of those, got {describe(salt)}")
