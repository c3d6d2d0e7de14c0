"""Reads index tensors that may hold bad values. The CPU raises at once; a GPU neither waits nor trips an assert."""

import functools

import torch
from torch import Tensor

from attentile.front import faults, indexing, ops


def raise_reported() -> None:
    """Raises what a GPU found in an earlier call. In a compiled graph, the operators do that when they run."""
    if not torch.compiler.is_compiling():
        faults.raise_reported()


def check_range(name: str, x: Tensor, most: Tensor | int, least: int = 0, error: type[Exception] = ValueError) -> None:
    """On the host. `x` is a vector."""
    if (bad := (x < least) | (x > most)).any():
        n = int(bad.int().argmax())
        raise error(
            f"{name} must be from {least} to {most if isinstance(most, int) else int(most[n])}, got {int(x[n])}"
        )


@functools.cache
def code(name: str) -> int:
    return faults.code(faults.Fault(IndexError, f"element {{}} of {name} was out of range"))


def vetted(name: str, x: Tensor, size: int, wraps: bool = False) -> Tensor:
    """Indices into `size` rows, in which each bad one has been reported and has become `size`.

    With `wraps`, a negative index counts from the end.
    """
    return (_vet if ops.is_addressable(x) else _vet_operator)(name, x, size, wraps)


def _vet(name: str, x: Tensor, size: int, wraps: bool) -> Tensor:
    faults.raise_reported()
    flat, least = x.flatten(), -size if wraps else 0
    if flat.numel() == 0:
        return x
    if indexing.checking(x):
        low, high = map(int, flat.aminmax())
        if low < least or high >= size:
            check_range(name, flat, size - 1, least, IndexError)
        return x if low >= 0 else x % size
    if indexing.on_triton(x):
        from attentile.compat._flash import index_kernels

        return index_kernels.vet(flat, least, size, code(name)).view(x.shape)
    bad = (flat < least) | (flat >= size)
    indexing.report(bad, code(name))
    return torch.where(flat < 0, flat + size, flat).masked_fill(bad, size).view(x.shape)


@torch.library.custom_op("attentile::vet_indices", mutates_args=())
def _vet_operator(name: str, x: Tensor, size: int, wraps: bool) -> Tensor:
    return x.new_empty(x.shape, dtype=torch.int64).copy_(_vet(name, x, size, wraps))


_vet_operator.register_fake(lambda name, x, size, wraps: x.new_empty(x.shape, dtype=torch.int64))


def orderly(offsets: Tensor, lengths: Tensor) -> Tensor:
    """Whether offsets start at 0 and never go back. If not, no row's sequence is certain."""
    return (offsets[0] == 0) & (lengths >= 0).all()


def locate(offsets: Tensor, rows: int, first: Tensor | int, step: int, outside: int) -> tuple[Tensor, Tensor]:
    """For each row of a packed tensor: its sequence `b`, and `first[b] + step * index`, from its index in that.

    Rows after the last sequence get `outside`. Rows get -1 if their `first` is negative, if their sequence ends past
    the tensor, or if the offsets are not orderly.
    """
    if offsets.shape[0] == 1:
        return offsets.new_zeros(rows), offsets.new_full((rows,), outside)
    if indexing.on_triton(offsets):
        from attentile.compat._flash import index_kernels

        return index_kernels.locate(offsets, rows, first, step, outside)
    row = torch.arange(rows, device=offsets.device)
    sequence = torch.searchsorted(offsets[1:-1].contiguous(), row, right=True)
    start, end = offsets[sequence], offsets[sequence + 1]
    first = first[sequence] if isinstance(first, Tensor) else first
    values = torch.where((end <= rows) & (first >= 0), first + (row - start) * step, -1)
    return sequence, torch.where(orderly(offsets, offsets.diff()), torch.where(row < end, values, outside), -1)
