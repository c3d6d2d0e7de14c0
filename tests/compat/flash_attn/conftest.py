import pytest

from attentile.front import indexing


@pytest.fixture
def fused(monkeypatch):
    """Sends CPU tensors to the GPU's kernels, in Triton's interpreter."""
    pytest.importorskip("triton_interpreter").prepare(monkeypatch)
    monkeypatch.setattr(indexing, "on_triton", lambda x: True)
