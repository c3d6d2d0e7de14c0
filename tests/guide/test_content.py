"""What the guide says of attentile is true: its snippets run, and its names, tables and numbers are the library's."""

import json
import os
import pkgutil
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

GUIDE = Path(__file__).parents[2] / "guide"
ARTICLES = {x.stem: x.read_text("utf-8") for x in sorted((GUIDE / "site/content/posts").glob("[a-z]*.md"))}
SNIPPETS = {
    f"{article}-{index}": code
    for article, text in ARTICLES.items()
    for index, code in enumerate(re.findall(r"^```python\n(.*?)^```", text, re.M | re.S), 1)
}
ELSEWHERE = re.compile(r"# Needs (vLLM|JAX)\.")  # tests/jax runs the second kind


def marked(name):
    return pytest.param(name, marks=[pytest.mark.gpu] * SNIPPETS[name].startswith("# Needs a GPU."))


@pytest.mark.parametrize("name", [marked(name) for name, code in SNIPPETS.items() if not ELSEWHERE.match(code)])
def test_snippet_runs(name):
    with torch.random.fork_rng(devices=[]):
        exec(compile(SNIPPETS[name], name, "exec"), {})


def test_snippets_are_short_and_marked():
    assert {name.split("-")[0] for name in SNIPPETS} == {"transformer", "efficient", "flash", "serving"}
    for name, code in SNIPPETS.items():
        compile(code, name, "exec")
        assert code.count("\n") <= 20, name
        assert ("vllm" in code) == code.startswith("# Needs vLLM."), name
        assert ("cuda" in code) == code.startswith("# Needs a GPU."), name


def test_names_in_the_prose_exist():
    names = {x for text in ARTICLES.values() for x in re.findall(r"`(attentile(?:\.\w+)+)`", text)}
    assert len(names) >= 4
    for name in names:
        pkgutil.resolve_name(name)


# Each card gets an index of its own, since the back ends remember what they found for a device.
CHOOSE = """
import sys, torch, attentile
from torch._subclasses import FakeTensorMode

for index, card in enumerate(sys.argv[1:]):
    torch.version.hip = "7.0" if card == "rocm" else None
    torch.cuda.get_device_capability = lambda *_: (9, 4) if card == "rocm" else divmod(int(card), 10)
    torch.cuda.get_device_name = lambda *_: card
    with FakeTensorMode():
        q = torch.empty(1, 4096, 2, 256, dtype=torch.float16, device="cpu" if card == "cpu" else f"cuda:{index}")
        print(attentile.which_backend(q, q, q))
"""


@pytest.mark.slow
def test_table_of_hardware_names_the_back_end_that_is_chosen():
    pytest.importorskip("triton")
    pytest.importorskip("cuda.bindings")
    cards = {"V100": "70", "T4": "75", "A100": "80", "RTX 4090": "89", "H100": "90", "H200": "90", "B200": "100"}
    cards |= {"AMD MI300": "rocm", "CPU": "cpu"}
    rows = re.findall(r"^\| ([^|]+) \|[^|]+\| `(\w+)`", ARTICLES["flash"], re.M)
    stated = {card: backend for names, backend in rows for card in names.split(", ")}
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "0"}
    chosen = subprocess.check_output([sys.executable, "-c", CHOOSE, *cards.values()], env=environment, text=True)
    assert stated == dict(zip(cards, chosen.split(), strict=True))


def test_exported_numbers_are_current():
    """If this fails after a deliberate change, run `make guide-data`."""

    def leaves(x, path=""):
        if isinstance(x, dict | list):
            items = x.items() if isinstance(x, dict) else enumerate(x)
            return {where: leaf for key, part in items for where, leaf in leaves(part, f"{path}/{key}").items()}
        return {path: x}

    fresh = json.loads(json.dumps(runpy.run_path(str(GUIDE / "export/library.py"))["export"](mask_lengths=(256, 1024))))
    saved = json.loads((GUIDE / "data/library.json").read_text("utf-8"))
    saved["masks"] = [x for x in saved["masks"] if x["n"] <= 1024]  # longer ones are slow to count
    assert leaves(fresh) == pytest.approx(leaves(saved), abs=2e-6)
