"""The wheel is pure Python, holds every source file, and runs outside the checkout."""

import json
import os
import runpy
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, timeout=240, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    pytest.importorskip("hatchling")
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT)  # by way of the sdist
    (file,) = folder.glob("attentile-*-py3-none-any.whl")
    return file


def test_the_wheel_holds_every_source_file(wheel):
    files = (x for x in (ROOT / "src").rglob("*") if x.is_file() and "__pycache__" not in x.parts)
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert packed == {x.relative_to(ROOT / "src").as_posix() for x in files}
    assert {".cu", ".cuh", ".hpp", ".typed"} <= {Path(name).suffix for name in packed}


def test_make_installs_from_the_indexes_that_pip_would_use(tmp_path, monkeypatch):
    (tmp_path / "pip.conf").write_text(
        "[global]\nindex-url = file:///overridden\nfind-links = /overridden\ncert = /my certificates\n"
        "[install]\nindex-url = file:///mirror\nextra-index-url =\n  file:///a?b=c\n  file:///d\n"
    )
    for name in [x for x in os.environ if x.startswith("PIP_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    monkeypatch.setenv("PIP_FIND_LINKS", "/wheels")
    packages = runpy.run_path(str(ROOT / "install/packages.py"))
    options = packages["options"](packages["settings"]())
    indexes = ["--index-url=file:///mirror", "--extra-index-url=file:///a?b=c", "--extra-index-url=file:///d"]
    assert options[:4] == [*indexes, "--find-links=/wheels"] and "--cert=/my certificates" in options


@pytest.mark.slow
def test_the_installed_demo_runs(wheel, tmp_path):
    site = tmp_path / "site"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", site, wheel)
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}

    script = "import sys, attentile; print(attentile.__file__, *sys.modules, sep='\\n')"
    location, *modules = run(sys.executable, "-c", script, **outside).splitlines()
    assert Path(location).is_relative_to(site)
    assert not {"transformers", "typer", "rich"} & set(modules)

    report = json.loads(run(site / "bin/attentile", "demo", "--device", "cpu", "--json", **outside))
    assert [cell["backend"] for cell in report["cells"]] == ["cpu", "cpu"]
