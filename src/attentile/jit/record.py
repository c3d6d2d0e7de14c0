"""The record of the kernels that a run used, from which `attentile warm` builds them again.

It is a folder with a file for each kernel, so any number of processes may add to it. A file holds the whole source,
and so needs no planner, and no device, to be built.
"""

import hashlib
import json
import os
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from attentile.jit import files, fingerprint

VARIABLE = "ATTENTILE_RECORD"


class Kernel(NamedTuple):
    name: str
    compiler: str  # "nvrtc", "c++" or "triton". The last has no source here, and cannot be built from its record.
    target: tuple[str, ...]  # what that compiler's module needs to know of the hardware
    source: str


def add(kernel: Kernel) -> None:
    """Does nothing unless the variable names a folder."""
    if not (folder := os.environ.get(VARIABLE)):
        return
    key = hashlib.sha256(repr(kernel).encode()).hexdigest()[:16]
    path = Path(folder).expanduser() / f"{kernel.name}-{key}.json"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        files.publish(path, json.dumps({"attentile": fingerprint.SOURCE, **kernel._asdict()}).encode(), public=True)
    except OSError as error:
        warnings.warn(f"attentile could not add {kernel.name} to {VARIABLE}: {error}", stacklevel=1)


def parse(fields: Mapping[str, Any]) -> Kernel:
    """From one file's JSON. Raises ValueError if that is no record, or one that other code made."""
    made_by, name, compiler, target, source = (fields.get(x, 0) for x in ("attentile", *Kernel._fields))
    texts = isinstance(target, list) and all(isinstance(x, str) for x in (name, compiler, source, *target))
    if not (texts and re.fullmatch(r"\w[\w.+-]*", name)):  # the name becomes part of a path
        raise ValueError("it is no record of a kernel")
    if made_by != fingerprint.SOURCE:
        raise ValueError("another version of attentile recorded it, whose kernels this one would not ask for")
    return Kernel(name, compiler, tuple(target), source)
