"""The sweep over transformers' architectures finds faults, and outlives a model that hangs or eats memory."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("transformers")

# Each fault is planted in one architecture. The sweep forks, so it needs a process that has run nothing else.
SCRIPT = """
import sys, time, torch, sweep, attentile
from attentile.compat.transformers import attending

def attend(module, query, key, value, mask, attend=attending.attend, **keywords):
    kind = module.config.model_type
    if kind == "mistral":
        mask = None
    if kind == "gemma":
        time.sleep(1000)
    if kind == "olmo":
        torch.empty(1 << 34, dtype=torch.uint8)
    if kind == "phi":
        raise NotImplementedError("on a whim")
    return attend(module, query, key, value, mask, **keywords)

attending.attend = attend
sys.exit(sweep.main())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it limits memory only on Linux")
@pytest.mark.slow
def test_planted_faults_are_found(tmp_path):
    results = tmp_path / "results.jsonl"
    options = ["gemma", "llama", "mistral", "olmo", "phi", "--checks", "left", "--timeout", "6", "--results", results]
    script = f"import sys; sys.path.insert(0, {str(Path(__file__).parents[2] / 'helpers')!r})\n{SCRIPT}"
    done = subprocess.run([sys.executable, "-c", script, *options], capture_output=True, text=True)
    verdicts = {x["name"]: x["results"]["left padding"][0] for x in map(json.loads, results.read_text().splitlines())}
    assert verdicts == {
        "gemma": "crashed",
        "llama": "equal",
        "mistral": "different",
        "olmo": "crashed",
        "phi": "refused, though sdpa runs it",
    }
    assert (done.returncode, "FAULT mistral, left padding: different" in done.stdout) == (1, True)
