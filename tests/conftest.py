"""Fixtures that pin a test to one back end and make uninitialised memory show."""

import atexit
import contextlib
import dataclasses
import fcntl
import gc
import os
import re
import shutil
import signal
import sys

import pytest
import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads it on import, and torch.compile may import Triton
    gc.set_threshold(20_000)  # a compiler's objects would set off many collections. A GPU's memory could not wait.

pytest.register_assert_rewrite("harness")

import gpu_model  # noqa: E402
import gpu_order  # noqa: E402
import harness  # noqa: E402

from attentile.front import dispatch, faults, private, shortcut  # noqa: E402
from attentile.front.backends import warp  # noqa: E402
from attentile.kernels.warp import Card  # noqa: E402

# They run in a process of their own: `make test-jax`. Beside JAX's GPU client, PyTorch's graph captures can fail.
collect_ignore = ["jax"]


def pytest_addoption(parser):
    parser.addoption("--on-model", action="store_true", help="run the CUDA families' tests on a model of a GPU")


def pytest_configure(config):
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    # Inductor takes longer to start its pool, and to try each set of vector instructions, than to build our graphs.
    os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    if hasattr(config, "workerinput"):  # pytest-xdist's workers share the cores
        torch.set_num_threads(2)
    elif getattr(config.option, "numprocesses", None):
        os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # for the workers, whose idle threads would spin
        if torch.cuda.is_available() and config.option.maxschedchunk is None:
            config.option.maxschedchunk = 1  # or a worker holds dozens of tests back while it compiles for one


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Modules and tests last as long as the run, and each search for garbage among them would take seconds."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # or Triton reports its objects as leaked


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if hasattr(config, "workerinput") and torch.cuda.is_available():
        on_gpu = [x for x in items if x.get_closest_marker("gpu")]
        items[:] = [*gpu_order.arranged(on_gpu), *(x for x in items if not x.get_closest_marker("gpu"))]


def pytest_generate_tests(metafunc):
    names = [mark.args[0] for mark in metafunc.definition.iter_markers("parametrize")]
    chosen = any(x == "target" if isinstance(x, str) else "target" in x for x in names)
    if "target" in metafunc.fixturenames and not chosen:
        metafunc.parametrize("target", harness.params(*harness.MAIN_TARGETS), indirect=True)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available() and not _is_modelled(item):
        pytest.skip("needs a CUDA GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        return (yield)
    except (AssertionError, RuntimeError) as error:
        if not (
            _is_modelled(item) and re.search("not compiled with CUDA|dummy base class|no NVIDIA driver", str(error))
        ):
            raise
        with contextlib.suppress(ValueError, IndexError, ZeroDivisionError):
            faults.raise_reported()
        pytest.skip("calls CUDA itself, which the model is not")


def _is_modelled(item):
    target = item.callspec.params.get("target") if hasattr(item, "callspec") else None
    cuda = isinstance(target, harness.Target) and target.device == "cuda" and target.backend in ("hopper", "warp")
    return cuda and item.config.getoption("on_model")


@pytest.fixture(autouse=True)
def _little_memory_is_kept():
    """Workers share the GPU, and each one's allocator would keep the most that it ever needed."""
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2**29:
        torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def _no_fault_is_left():
    """A kernel's report fails the test that caused it, and not the next one."""
    yield
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    faults.raise_reported()


@pytest.fixture(autouse=True)
def _no_plan_is_inherited():
    """Tests replace back ends and their choices."""
    shortcut.forget()


@pytest.fixture
def ctrl_c():
    """A process that a shell starts in the background ignores SIGINT."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def faults_wait(monkeypatch):
    """Calls do not raise what kernels report, so a backward can follow a bad forward. Gives the way to expect it."""
    raise_reported = faults.raise_reported
    monkeypatch.setattr(faults, "raise_reported", lambda: None)

    def expect(error, words):
        if torch.cuda.is_initialized():  # the model of a GPU has finished when a call returns
            torch.cuda.synchronize()
        with pytest.raises(error, match=words):
            raise_reported()

    return expect


@pytest.fixture
def much_memory(tmp_path_factory):
    """Tests that take many GiB of the GPU go one at a time, across pytest-xdist's workers, and hand it back."""
    with open(tmp_path_factory.getbasetemp().parent / "much-memory.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
        if torch.cuda.is_initialized():
            gc.collect()
            torch.cuda.empty_cache()


@pytest.fixture
def target(request, monkeypatch, poison):
    """A harness.Target. Only missing hardware or tools skip it: a back end that declines for another reason fails."""
    target, multiprocessors = request.param, gpu_model.MULTIPROCESSORS
    if _is_modelled(request.node):  # with an H100's plans
        target, multiprocessors = dataclasses.replace(target, device="cpu", card=target.card or (9, 0)), 132
    if target.backend == "warp" and target.card is None and warp.card(torch.device("cuda", 0)).turing:
        target = dataclasses.replace(target, dtype=torch.float16)  # a T4's only type
    if target.backend == "hopper" and target.device == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    if target.backend == "hopper" and target.cuts is not None:
        harness.force_filling(monkeypatch, target.cuts)
    if target.backend == "cpu" and not any(map(shutil.which, ("c++", "g++", "clang++"))):
        pytest.skip("needs a C++ compiler")
    if target.backend == "triton" and target.device == "cpu":
        pytest.importorskip("triton_interpreter").prepare(monkeypatch)
    if target.modelled:
        gpu_model.prepare(monkeypatch, target.backend, target.card or (9, 0), multiprocessors)
    elif target.card:
        card = Card(target.card, 0)
        if not Card(torch.cuda.get_device_capability(), 0).can_stand_in_for(card):
            pytest.skip("needs a greater GPU")
        monkeypatch.setattr(warp, "card", lambda device: card)
    if target.backend in ("hopper", "warp"):  # so that it also gets the calls that name no back end
        monkeypatch.setattr(warp, "leads", lambda call, device: target.backend == "warp" or call.q.dtype == "float32")
    for name in dispatch.BACKENDS.keys() - {target.backend}:

        def forbidden(*args, name=name):
            raise AssertionError(f"the {name!r} back end ran in a test of {target.backend!r}")

        harness.replace_backend(monkeypatch, name, prepare=forbidden)
    return target


@pytest.fixture(scope="session")
def torch_has_listed_its_functions():
    """PyTorch builds tables of its functions at first use. Built under `poison`, they would hold the stand-ins."""
    with torch.device("cpu"):
        x = torch.empty(1)
    torch.compile(lambda x: torch.empty_like(x).new_empty(1), backend="eager", fullgraph=True)(x)


@pytest.fixture
def poison(monkeypatch, torch_has_listed_its_functions):
    """What attentile allocates without filling starts as NaN, or as all ones for integers.

    The functions are patched because a dispatch mode would send calls down another route.
    """

    def poisoned(allocate):
        def wrapper(*args, **kwargs):
            x = allocate(*args, **kwargs)
            if type(x) is torch.Tensor and sys._getframe(1).f_globals.get("__name__", "").startswith("attentile."):
                x.fill_(torch.nan if x.is_floating_point() else -1 if x.is_signed() else 255)
            return x

        return wrapper

    def allocator(device):
        return poisoned(lambda sizes, strides, dtype: torch.empty_strided(sizes, strides, dtype=dtype, device=device))

    monkeypatch.setattr(private, "allocator", allocator)
    for name in ("empty", "empty_like", "empty_strided"):
        monkeypatch.setattr(torch, name, poisoned(getattr(torch, name)))
    for name in ("new_empty", "new_empty_strided"):
        monkeypatch.setattr(torch.Tensor, name, poisoned(getattr(torch.Tensor, name)))
