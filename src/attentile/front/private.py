"""Every private name of PyTorch that attentile uses, so that a new release has one file to be checked against.

Nothing here imports the compiler before it is needed, since that takes seconds.
"""

import ctypes
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

_Function = TypeVar("_Function", bound=Callable[..., Any])
Empty = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]  # takes sizes, strides and a dtype

any_autocast = torch._C._is_any_autocast_enabled
is_deterministic = torch._C._get_deterministic_algorithms
is_profiled = torch._C._autograd._profiler_enabled
any_requires_grad = torch._C._any_requires_grad
is_lazy_zeros = Tensor._is_zerotensor  # autograd's, which have no memory
mark_changed = torch._C._increment_version  # takes a sequence of tensors, and tells autograd of a write in place
check = torch._check
assert_async = torch._assert_async
without_subclass_functions = torch._C.DisableTorchFunctionSubclass
has_avx512_bf16, request_amx = torch.cpu._is_avx512_bf16_supported, torch.cpu._init_amx
raw_stream: Callable[[int], int] = getattr(torch._C, "_cuda_getCurrentRawStream", lambda index: 0)
current_gpu: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", lambda: -1)

BACKEND_SELECT = torch._C.DispatchKey.BackendSelect
MULTIHEAD = torch.ops.aten._native_multi_head_attention.default
flash_attention = torch.ops.aten._flash_attention_forward  # it has a backward
DYNAMO_CALL = ("torch._dynamo.symbolic_convert", "call_function")  # the module and the name of a frame


def is_watched() -> bool:
    """Whether a dispatch mode or torch.jit.trace looks at each operation."""
    return bool(torch._C._len_torch_dispatch_stack() or torch._C._get_tracing_state())


def is_transformed() -> bool:
    """Whether tensors may carry tangents or torch.func's wrappers, which only an autograd.Function notices."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def saving_hooks() -> bool:
    """Whether hooks get the tensors that autograd saves, as in a checkpoint."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def quick_apply(function: Any) -> Callable[..., Any]:
    """The `apply` of an autograd.Function, without what that does for torch.func."""
    return super(torch.autograd.Function, function).apply  # type: ignore[no-any-return]


def is_functionalizing() -> bool:
    return any(x.key().name == "Functionalize" for x in torch._C._functorch.get_interpreter_stack() or ())


def version(x: Tensor) -> int:
    """Rises at each change in place."""
    return x._version


def ragged_dim(x: Any) -> int:
    """Of a jagged tensor."""
    return x._ragged_idx  # type: ignore[no-any-return]


def known_extremes(x: Any) -> dict[str, Any]:
    """The shortest and the longest of a jagged tensor's lengths, where it has worked them out."""
    return {"min_seqlen": x._maybe_min_seqlen, "max_seqlen": x._maybe_max_seqlen}


def allocator(device: torch.device) -> Empty:
    """Gives uninitialised tensors as compiled code gets them, in half the time of `torch.empty`."""
    quick: Any = torch._C._dynamo.guards
    if device.type == "cpu":
        return quick._empty_strided_cpu  # type: ignore[no-any-return]
    index, on_current_gpu = device.index, quick._empty_strided_cuda

    def empty(sizes: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if current_gpu() == index:
            return on_current_gpu(sizes, strides, dtype)  # type: ignore[no-any-return]
        return torch.empty_strided(sizes, strides, dtype=dtype, device=device)

    return empty


def native_library() -> ctypes.CDLL:
    """A look-up in it also searches the libraries that it links."""
    return ctypes.CDLL(torch._C.__file__)


def compile_time(function: _Function) -> _Function:
    """What `torch.compiler.assume_constant_result` does."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@compile_time
def has_memory_budget() -> bool:
    """Whether the graph that Dynamo is tracing must save less for its backward than is fastest."""
    from torch._functorch import config
    from torch.fx import traceback

    notes = traceback.get_current_meta().get("custom", {})
    budget = notes.get(getattr(traceback, "MEMORY_BUDGET_ANNOTATION_KEY", None), config.activation_memory_budget)
    return bool(budget < 1)


def without_dynamo(function: _Function) -> _Function:
    """What `torch.compiler.disable` does. It imports the compiler at the first call."""
    return _disable_dynamo(function)  # type: ignore[return-value]


def dynamo_is_loaded() -> bool:
    return "torch._dynamo" in sys.modules


def current_node() -> Any:
    """The node of its graph that Dynamo is running on fake tensors, or None."""
    return torch._dynamo.utils.get_current_node()


def guard_compiled_code(module: str, name: str) -> bool:
    """If Dynamo is tracing, has its code run only while this global keeps its value, and returns True."""
    tracer = sys.modules.get("torch._dynamo.symbolic_convert")
    frame = None if tracer is None else getattr(tracer.tls, "current_tx", None)
    if frame is not None:
        from torch._dynamo.guards import GuardBuilder, install_guard
        from torch._dynamo.source import AttrSource

        install_guard(AttrSource(frame.import_source(module), name).make_guard(GuardBuilder.CONSTANT_MATCH))
    return frame is not None


def keep_saved_tensors() -> None:
    """Lets the backward of compiled code be repeated."""
    from torch._functorch import config

    config.donated_buffer = False


def forget_dispatch(operator: Any) -> None:
    """Compilers dispatch in Python, and remember where each key led."""
    operator._dispatch_cache.clear()


def destroy(library: Any) -> None:
    """Undoes the registrations of a `torch.library.Library`."""
    library._destroy()
