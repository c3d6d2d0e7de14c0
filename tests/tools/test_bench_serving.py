"""The bench's serving suite: its results are checked, and its limit counts the right work."""

import json

import pytest
import torch

from attentile.compat.flash_attn_3 import flash_attn_interface
from attentile.tools import cli, reference
from attentile.tools.bench import serving, settings

CPU = torch.device("cpu")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_step_is_timed_beside_its_limit(capsys, monkeypatch, device):
    monkeypatch.setattr(serving.decode, "ROTATED_BYTES", 0)
    monkeypatch.setattr(serving.timing, "_BLOCK_SECONDS", 0.001)
    sizes = ["--lengths", "128", "--rounds", "1", "--dtype", "fp32" if device == "cpu" else "bf16"]
    assert cli.main(["bench", "serving", "--device", device, *sizes, "--json"]) == 0
    summary = json.loads(capsys.readouterr().out)["summary"][0]
    assert (summary["rival"], summary["timed"]) == ("limit", len(serving._STEPS))


def test_the_limit_counts_a_shared_prefix_once_and_only_the_keys_in_a_window():
    shared = serving._Step((3, 5), 2, heads=4, kv_heads=2, dim=8, shared=16)
    assert shared.bytes("bf16") == (16 + 3 + 5) * 2 * 16 * 2
    assert shared.flops() == 2 * (18 + 19 + 20 + 21) * 4 * 16
    windowed = serving._Step((3, 50), heads=1, kv_heads=1, dim=8, window=10, fp8=True)
    assert (windowed.bytes("bf16"), windowed.flops()) == (13 * 16, 2 * 13 * 16)


def test_a_peer_with_flash_attn_3_s_interface_passes_the_check_and_a_wrong_result_does_not(monkeypatch):
    monkeypatch.setitem(serving.PACKAGES, "flash-attn-3", flash_attn_interface.__name__)
    batch = serving._draw(serving._Step((40, 70), chunk=9, window=20), "fp32", CPU)
    assert serving._check(batch, "fp32", serving._flash_attn_3(batch)()) < 1e-5
    unwindowed = batch._replace(step=serving._Step((40, 70), chunk=9))
    with pytest.raises(reference.WrongResult):
        serving._check(batch, "fp32", serving._ours(settings.defaults("cpu", 1), unwindowed)())
