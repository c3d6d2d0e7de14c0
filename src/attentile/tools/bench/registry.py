"""The suites. Each is a function `(settings, device) -> steps` in this package, imported when it is chosen."""

import importlib
from collections.abc import Iterable

import torch

from attentile.tools.bench.settings import Settings
from attentile.tools.bench.steps import SuiteStep

SUITES = {
    "grid": "speed:grid",
    "offgrid": "speed:off_grid",
    "dims": "speed:dims",
    "models": "models:steps",
    "short": "models:short",
    "whole": "whole:steps",
    "gqa": "speed:gqa",
    "varlen": "speed:varlen",
    "window": "speed:window",
    "deterministic": "speed:deterministic",
    "variants": "variants:steps",
    "sparse": "sparse:steps",
    "fp8": "fp8:steps",
    "decode": "decode:steps",
    "serving": "serving:steps",
    "ring": "ring:steps",
    "peak": "peak:steps",
    "yardsticks": "yardsticks:steps",
    "functions": "functions:steps",
    "bounds": "bounds:steps",
    "memory": "memory:steps",
    "startup": "startup:steps",
    "approx": "approx:steps",
    "model": "model:steps",
}


def steps(suite: str, settings: Settings, device: torch.device) -> list[SuiteStep]:
    module, _, function = SUITES[suite].partition(":")
    found: Iterable[SuiteStep] = getattr(importlib.import_module(f"{__package__}.{module}"), function)(settings, device)
    return list(found)
