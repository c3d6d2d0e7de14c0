"""Loads and launches kernels through the CUDA driver."""

import contextlib
import ctypes
import functools
import importlib.util
from array import array
from collections.abc import Iterator
from typing import Any, NamedTuple

PER_THREAD_STREAM = 2  # this one handle stands for another stream in each thread


class Function:
    """A kernel that takes one struct by value. A launch's `arguments` is the address of a pointer to that struct."""

    def __init__(self, handle: Any, threads: int, shared_bytes: int) -> None:
        self._handle, self._threads, self._shared_bytes = handle, threads, shared_bytes
        self._launch, self._launch_with = _api().cuLaunchKernel, _api().cuLaunchKernelEx

    def launch(self, blocks: int, stream: int, arguments: int) -> None:
        _ok(self._launch(self._handle, blocks, 1, 1, self._threads, 1, 1, self._shared_bytes, stream, arguments, 0))

    def launch_early(self, blocks: int, stream: int, arguments: int) -> None:
        """Lets the kernel start before the last one ends. It must run `griddepcontrol.wait` before any access."""
        config = _early_config(blocks, self._threads, self._shared_bytes, stream)
        _ok(self._launch_with(config, self._handle, arguments, 0))


@functools.lru_cache(maxsize=1024)
def _early_config(blocks: int, threads: int, shared_bytes: int, stream: int) -> Any:
    api = _api()
    attribute = api.CUlaunchAttribute()
    attribute.id = api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    config = api.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes, config.hStream = shared_bytes, api.CUstream(stream)
    config.attrs, config.numAttrs = [attribute], 1
    return config


class Module:
    """A binary, loaded in the current context for the life of the process."""

    def __init__(self, cubin: bytes) -> None:
        self._handle = _ok(_api().cuModuleLoadData(cubin))[1]

    def function(self, name: str, threads: int, shared_bytes: int = 0) -> Function:
        api = _api()
        handle = _ok(api.cuModuleGetFunction(self._handle, name.encode()))[1]
        if shared_bytes:  # other launches of this kernel may take more, so it is allowed all that there is
            most = api.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
            limit = api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            room = _ok(api.cuDeviceGetAttribute(most, _ok(api.cuCtxGetDevice())[1]))[1]
            static = _ok(api.cuFuncGetAttribute(api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, handle))[
                1
            ]
            _ok(api.cuFuncSetAttribute(handle, limit, room - static))
        return Function(handle, threads, shared_bytes)

    def variable(self, name: str) -> int:
        """The address of a `__device__` variable."""
        return int(_ok(_api().cuModuleGetGlobal(self._handle, name.encode()))[1])


class Context:
    """A context on a GPU: the primary one, or another that the caller has made current, such as a green one."""

    def __init__(self, handle: Any, multiprocessors: int) -> None:
        self.handle, self.address, self.multiprocessors = handle, int(handle), multiprocessors
        self.here, self.elsewhere = Place(self, True), Place(self, False)


class Place(NamedTuple):
    """The context that a thread's launches go to."""

    context: Context
    current: bool

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Makes it current, which all else in this module needs."""
        _ok(_api().cuCtxPushCurrent(self.context.handle))
        try:
            yield
        finally:
            _ok(_api().cuCtxPopCurrent())


def place(index: int) -> Place:
    """The current context if it is on this GPU, and otherwise its primary one. A new thread has no context."""
    api, primary = _api(), _primary(index)
    current = api.cuCtxGetCurrent()[1]
    if (address := int(current)) == primary.address:
        return primary.here
    if address == 0 or int(_ok(api.cuCtxGetDevice())[1]) != index:
        return primary.elsewhere
    return _other(index, _ok(api.cuCtxGetId(current))[1]).here  # addresses are reused, and ids are not


@functools.cache
def _primary(index: int) -> Context:
    api = _api()
    _ok(api.cuInit(0))
    device = _ok(api.cuDeviceGet(index))[1]
    count = _ok(api.cuDeviceGetAttribute(api.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device))[1]
    return Context(_ok(api.cuDevicePrimaryCtxRetain(device))[1], count)


@functools.cache
def _other(index: int, identity: int) -> Context:
    """The current context, which may have only some of the multiprocessors."""
    api = _api()
    current = api.cuCtxGetCurrent()[1]
    failed, share = api.cuCtxGetDevResource(current, api.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM)
    return Context(current, _primary(index).multiprocessors if failed else share.sm.smCount)


@contextlib.contextmanager
def outside_capture() -> Iterator[None]:
    """Lets this thread allocate host memory while a graph is being captured, which would otherwise end the capture."""
    if importlib.util.find_spec("cuda") is None:
        yield
        return
    api = _api()
    mode = _ok(api.cuThreadExchangeStreamCaptureMode(api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))[1]
    try:
        yield
    finally:
        _ok(api.cuThreadExchangeStreamCaptureMode(mode))


def identity(stream: int) -> tuple[int, int | None]:
    """A number that no other stream of the context ever has, which is not true of its handle, and that of the graph
    that it is capturing, if any. Launches with the same identity never overlap."""
    if stream == 0:  # the default stream cannot be captured
        return -1, None
    api = _api()
    if not _ok(api.cuStreamIsCapturing(stream))[1]:
        return int(_ok(api.cuStreamGetId(stream))[1]), None
    return stream, int(_ok(api.cuStreamGetCaptureInfo(stream))[2])


def clear(address: int, words: int, stream: int) -> None:
    _ok(_api().cuMemsetD32Async(address, 0, words, stream))


@functools.lru_cache(maxsize=4096)  # allocators hand out the same addresses step after step
def tensor_map(
    address: int, sizes: tuple[int, ...], byte_strides: tuple[int, ...], box: tuple[int, ...]
) -> "array[int]":
    """A TMA descriptor of 16-bit elements, innermost axis first, under the 128-byte swizzle. Outside it lie zeros."""
    api = _api()
    encoded = api.cuTensorMapEncodeTiled(
        api.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
        len(sizes),
        address,
        [api.cuuint64_t(size) for size in sizes],
        [api.cuuint64_t(stride) for stride in byte_strides],
        [api.cuuint32_t(size) for size in box],
        [api.cuuint32_t(1)] * len(sizes),
        api.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        api.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        api.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        api.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return array("Q", ctypes.string_at(_ok(encoded)[1].getPtr(), 128))


@functools.cache
def _api() -> Any:
    return importlib.import_module("cuda.bindings.driver")


def _ok(result: tuple[Any, ...]) -> tuple[Any, ...]:
    if result[0]:
        raise RuntimeError(f"the CUDA driver failed with {result[0].name}")
    return result
