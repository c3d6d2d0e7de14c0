"""The kernel cache, and how many kernels a workload compiles."""

import errno
import os
import pickle
import resource
import signal
import stat
import tempfile
from pathlib import Path

import pytest
import torch
from harness import CPU, HOPPER_FREE, finish, on, python

import attentile
from attentile.jit import CompileError, cache, cxx, nvrtc, source

BINARY = bytes(range(256)) * 4096

# A process that has the cache and not torch, which takes seconds to import.
PRELUDE = f"""
import os, signal, sys, types
sys.modules["attentile"] = package = types.ModuleType("attentile")
package.__path__ = {list(attentile.__path__)}
from attentile.jit import cache
BINARY = bytes(range(256)) * 4096
def fetch(build):
    return cache.fetch("kernel", "source", ("compiler 1",), build)
"""


@pytest.fixture
def home(tmp_path, monkeypatch):
    """An empty home directory and an empty temporary one, for this process and its children."""
    for variable, name in (("HOME", "home"), ("TMPDIR", "tmp")):
        (tmp_path / name).mkdir()
        monkeypatch.setenv(variable, str(tmp_path / name))
    monkeypatch.setattr(tempfile, "tempdir", None)
    monkeypatch.delenv("ATTENTILE_CACHE_DIR", raising=False)
    return tmp_path / "home"


def builds(text="source", toolchain=("compiler 1",)) -> bool:
    """Fetches a kernel, and says whether it had to be built."""
    calls = []
    assert cache.fetch("kernel", text, toolchain, lambda: calls.append(1) or BINARY) == BINARY
    return bool(calls)


def entries(folder: Path, suffix=".bin") -> list[Path]:
    return sorted(folder.rglob(f"*{suffix}"))


def make_read_only(folder: Path, monkeypatch) -> None:
    """Root ignores permissions, so for root the calls that create files fail as on a read-only mount."""
    folder.chmod(0o500)
    if os.geteuid() != 0:
        return

    def guarded(create):
        def call(path, *args, **kwargs):
            if folder in Path(path).parents and not os.path.exists(path):
                raise OSError(errno.EROFS, "Read-only file system")
            return create(path, *args, **kwargs)

        return call

    for name in ("mkdir", "open"):
        monkeypatch.setattr(os, name, guarded(getattr(os, name)))


def test_an_entry_outlives_its_process(home):
    assert builds() and not builds()
    assert finish(python(PRELUDE + "print(fetch(None) == BINARY)")) == "True"
    (entry,) = entries(home / ".cache" / "attentile")
    assert entry.with_suffix(".src").read_text() == "source"


def test_keyed_by_content(home):
    keys = [("a", ("b", "c")), ("A", ("b", "c")), ("a", ("b", "C")), ("a", ("bc",)), ("ab", ("c",)), ("a", ("c", "b"))]
    assert all(builds(*key) for key in keys) and not any(builds(*key) for key in keys)


def test_the_variable_moves_it(home, tmp_path, monkeypatch):
    monkeypatch.setenv("ATTENTILE_CACHE_DIR", str(tmp_path / "a b" / "c"))
    assert builds() and not builds()
    assert entries(tmp_path) == entries(tmp_path / "a b" / "c") == entries(cache.directory()) != []


def test_eight_processes_start_together(home):
    """Each is held inside its build until all have missed. Then they publish, and read what the others publish."""
    script = PRELUDE + (
        "def build():\n"
        "    print('building', flush=True)\n"
        "    signal.sigwait([signal.SIGUSR1])\n"
        "    return BINARY\n"
        "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])\n"
        "signal.alarm(120)\n"
        "assert fetch(build) == BINARY\n"
        "assert all(fetch(None) == BINARY for _ in range(20))\n"
    )
    processes = [python(script) for _ in range(8)]
    assert [process.stdout.readline() for process in processes] == ["building\n"] * 8
    for process in processes:
        process.send_signal(signal.SIGUSR1)
    for process in processes:
        finish(process)
    assert not builds()
    assert sorted(path.suffix for path in cache.directory().iterdir()) == [".bin", ".src"]


@pytest.mark.parametrize(
    "damage",
    [lambda x: b"", lambda x: x[:10], lambda x: x[: len(x) // 2], lambda x: x[:-1], lambda x: b"!" + x[1:]],
    ids=["empty", "ten-bytes", "half", "one-byte-short", "one-byte-wrong"],
)
def test_a_damaged_entry_is_built_again(home, damage):
    builds()
    (entry,) = entries(home)
    entry.write_bytes(damage(entry.read_bytes()))
    assert builds() and not builds()


def test_an_entry_under_the_wrong_name_is_a_miss(home):
    builds("a"), builds("b")
    first, second = entries(home)
    second.write_bytes(first.read_bytes())
    assert builds("a") + builds("b") == 1


@pytest.mark.parametrize(
    "script", ["fetch(die)", "os.replace = die; fetch(lambda: BINARY)"], ids=["compiling", "publishing"]
)
def test_a_killed_process_is_in_nobodys_way(home, script):
    with python(f"{PRELUDE}die = lambda *_: os.kill(os.getpid(), signal.SIGKILL)\n{script}") as process:
        assert process.wait(60) == -signal.SIGKILL
    assert not entries(home)
    assert builds() and not builds()


def test_a_full_disk_costs_only_the_entry(home):
    limit = f"import resource; resource.setrlimit({resource.RLIMIT_FSIZE}, (1000, 1000))\n"
    assert finish(python(f"{PRELUDE}{limit}print(fetch(lambda: BINARY) == BINARY)")) == "True"
    assert not [path for path in home.parent.rglob("*") if path.is_file()]


def test_the_cache_may_be_deleted_at_any_time(home):
    def build():
        cache.directory().rmdir()
        return BINARY

    assert cache.fetch("kernel", "source", ("compiler 1",), build) == BINARY and not builds()


@pytest.mark.parametrize("fault", ["read-only", "not-a-directory"])
def test_a_home_that_cannot_be_written(home, tmp_path, monkeypatch, fault):
    if fault == "not-a-directory":
        (home / ".cache").touch()
    else:
        make_read_only(home, monkeypatch)
    assert builds() and not builds()
    assert len(entries(tmp_path / "tmp")) == 1 and not entries(home)


def test_a_read_only_cache_still_serves(home, tmp_path, monkeypatch):
    """As when it is baked into a container image."""
    builds()
    make_read_only(cache.directory(), monkeypatch)
    assert not builds()
    assert builds("new") and not builds("new") and len(entries(tmp_path / "tmp")) == 1


def test_nowhere_to_write(home, monkeypatch):
    (home / ".cache").touch()
    monkeypatch.setattr(tempfile, "tempdir", str(home / ".cache"))
    assert builds() and builds() and cache.directory() is None


def test_private_whatever_the_umask(home):
    finish(python(PRELUDE + "os.umask(0); fetch(lambda: BINARY)"))
    for path in (cache.directory(), *cache.directory().iterdir()):
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0


@pytest.mark.parametrize("fault", ["group-writable", "world-writable", "link", "another-owner"])
def test_a_directory_that_others_control_is_not_used(home, monkeypatch, fault):
    builds()
    folder = cache.directory()
    if fault == "link":
        folder.symlink_to(folder.rename(home / "elsewhere"))
    elif fault == "another-owner":
        user = os.geteuid() + 1
        folder.rename(folder.with_name(f"kernels-{user}"))
        monkeypatch.setattr(os, "geteuid", lambda: user)
    else:
        folder.chmod(0o770 if fault == "group-writable" else 0o707)
    assert builds() and builds("new") and len(entries(home)) == 1


def test_an_entry_that_others_can_write_is_a_miss(home):
    builds()
    entries(home)[0].chmod(0o666)
    assert builds() and not builds()


@pytest.mark.parametrize("compiler", ["c++", "nvrtc", pytest.param("nvrtc", marks=pytest.mark.gpu, id="nvrtc-gpu")])
def test_a_compiler_error_carries_the_log(home, tmp_path, compiler):
    """It points at the real file and line, survives the trip from a worker process, and is not cached."""
    (tmp_path / "main.cu").write_text('#include "fine.h"\n#include "fine.h"\nint x = no_such_name;\n')
    text = source.assemble(tmp_path / "main.cu", {"fine.h": "#pragma once\nstruct Fine {};\n"})
    if compiler == "nvrtc" and (reason := nvrtc.unavailable()):
        pytest.skip(reason)
    with pytest.raises(CompileError) as raised:
        try:
            nvrtc.cubin("broken", text, "sm_90a") if compiler == "nvrtc" else cxx.find([]).build("broken", text)
        except cxx.NoCompilerError as error:
            pytest.skip(str(error))
    error = pickle.loads(pickle.dumps(raised.value))
    assert "no_such_name" in error.log and ("main.cu:3" in error.log or "main.cu(3)" in error.log)
    assert "Fine" not in error.log and error.log in str(error) and "broken" in str(error)
    assert not list(home.rglob("broken*"))


@on(HOPPER_FREE, CPU)
def test_a_workload_shares_its_kernels(target):
    """Lengths, head counts, bands, scales and hints choose among few kernels, and a later process compiles none."""
    script = f"""
        import harness, torch
        from attentile.jit import cache

        def fetch(name, source, toolchain, build, fetch=cache.fetch):
            print(name)
            return fetch(name, source, toolchain, None)

        cache.fetch = fetch
        from tests.jit.test_cache import workload
        workload(harness.{target!r})
    """
    workload(target)
    names = finish(python(script)).split()
    assert 1 <= sum("forward" in name for name in names) <= 3 and sum("backward" in name for name in names) == 1


def workload(target):
    for step, length in enumerate([1, 2, 63, 64, 129, 500, 1024, 2048, 4097]):
        options = {"heads": 1 + step % 3, "kv_heads": 1, "scale": 0.1 * step - 0.2, "causal": step % 2 == 0}
        target.run(target.dense(length, 300 - step, batch=1 + step % 2, **options), deterministic=step % 3 == 0)
        target.run(target.packed([length, step], window=(step, 5), **options), max_seqlen_q=torch.tensor(length))
