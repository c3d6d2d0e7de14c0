"""The scorecard of a real server: `transformers serve`, with SmolLM2 on attentile, started as docs/score.md says."""

import os
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.pretrained]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MANUAL = Path(__file__).parents[2] / "docs/score.md"


@pytest.fixture
def url(tmp_path):
    for module in ("transformers", "openai", "uvicorn", "fastapi", "accelerate"):
        pytest.importorskip(module)
    (script,) = re.findall(r"```python\n(# serve.py.*?)```", MANUAL.read_text("utf-8"), re.DOTALL)
    (tmp_path / "serve.py").write_text(script)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = ["--device", "cpu", "--dtype", "float32", "--host", "127.0.0.1", "--port", str(port)]
    settings = os.environ | {"ATTENTILE_RECORD": str(tmp_path / "kernels")}
    with open(tmp_path / "log", "w") as log:
        command = [sys.executable, tmp_path / "serve.py", "serve", MODEL, *options]
        server = subprocess.Popen(command, stdout=log, stderr=log, env=settings, start_new_session=True)
    try:
        deadline = time.monotonic() + 400
        while "Uvicorn running" not in (said := (tmp_path / "log").read_text()):
            assert server.poll() is None and time.monotonic() < deadline, said
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}"
    finally:
        if server.poll() is None:
            os.killpg(server.pid, signal.SIGKILL)  # with the process in which it runs the model
        server.wait()


def test_smollm2_on_attentile(command, url, tmp_path):
    options = "--samples", 1, "--context", 256, "--max-tokens", 20, "--only", "retrieval,harmless"
    status, report, _ = command("score", url, *options, "--price-in", 1, "--price-out", 2, "--json")
    (found,) = report["endpoints"]
    assert (status, found["model"], found["answered"], found["errors"]) == (0, MODEL, 10, 0)
    assert found["groups"]["retrieval"]["share"] == 1
    assert list((tmp_path / "kernels").glob("cpu-*.json")), "the server did not run on attentile"

    tokenizer = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(MODEL)
    chats = [[{"role": "user", "content": x["prompt"]}] for x in report["tasks"]]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=True)["input_ids"]
    assert found["tokens_in"] == sum(map(len, prompts))
    assert found["cost"] == pytest.approx((found["tokens_in"] + 2 * found["tokens_out"]) / 1e6)
    assert 0 < found["first_token_seconds"]["p50"] <= found["first_token_seconds"]["p95"] < found["seconds"]
    assert found["tokens_per_second"] > found["total_tokens_per_second"] > 0
