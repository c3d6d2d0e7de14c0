"""Readies vLLM's CUDA wheel to run on a CPU. Import this before vLLM. `make test-vllm` installs what it needs."""

import importlib.util
import os

import pytest
import torch

if importlib.util.find_spec("vllm") is None:
    pytest.skip("needs vLLM: run `make test-vllm`", allow_module_level=True)

os.environ |= {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",  # or it opens a socket towards a public address, to learn its own
    "VLLM_TARGET_DEVICE": "cpu",  # the one platform that imports without vLLM's compiled operators
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # the engine stays in this process
}
if not torch.cuda.is_available():
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or vLLM disowns a Triton that has no driver
