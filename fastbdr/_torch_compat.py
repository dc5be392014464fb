"""Every private torch API that fastbdr uses. Review this module for each new torch release."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

# What torch.nn.functional.nll_loss calls, and its codes for `reduction`.
nll_loss_nd: Callable[..., Tensor] = torch._C._nn.nll_loss_nd
REDUCTION_CODES = {"none": 0, "mean": 1, "sum": 2}


def is_tracing() -> bool:
    """Return whether torch.compile or a dispatch mode is active, and would miss a native call."""
    return torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() > 0


def is_transform_active() -> bool:
    """Return whether a torch.func transform, forward-mode AD or torch.jit.trace is active."""
    return (
        torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch._C._get_tracing_state() is not None
    )


def is_in_backward() -> bool:
    """Return whether a backward pass is running, in which a forward call is a recomputation."""
    return bool(torch._C._current_graph_task_id() != -1)


def is_in_reentrant_checkpoint() -> bool:
    """Return whether gradients are off only because a checkpoint will recompute this code."""
    # Unlike no_grad, the forward method of a Function also disables forward-mode AD.
    if torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled():
        return False
    frame = inspect.currentframe()
    while frame is not None:
        is_checkpoint = frame.f_code.co_qualname == "CheckpointFunction.forward"
        if is_checkpoint and getattr(frame.f_locals.get("ctx"), "next_functions", None):
            return True
        frame = frame.f_back
    return False


def has_storage(tensor: Tensor) -> bool:
    """Return False for a wrapper without memory, such as a batched gradient under vmap."""
    return torch._C._has_storage(tensor)


def mark_constant_result[Function: Callable[..., object]](function: Function) -> Function:
    """Apply `torch.compiler.assume_constant_result` without its slow import of torch._dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def mark_static_address(tensor: Tensor) -> Tensor:
    """Apply `torch._dynamo.mark_static_address` without importing torch._dynamo.

    torch.compile disables CUDA graphs for a function that mutates any other input.
    """
    tensor._dynamo_static_input_type = "unguarded"  # type: ignore[attr-defined]
    return tensor


class CudaRuntime(NamedTuple):
    """The functions that csrc/bindings/cuda_context.h calls for each kernel launch.

    Each public wrapper in torch.cuda would add a microsecond or more.
    """

    exchange_device: Any
    restore_device: Any  # unlike cudaSetDevice, creates no context on the previous device
    get_current_stream: Any
    allocate: Any
    free: Any


def get_cuda_runtime() -> CudaRuntime:
    """Look up the CUDA functions, which only a CUDA build of torch has."""
    core: Any = torch._C
    return CudaRuntime(
        exchange_device=core._cuda_exchangeDevice,
        restore_device=core._cuda_maybeExchangeDevice,
        get_current_stream=core._cuda_getCurrentRawStream,
        allocate=core._cuda_cudaCachingAllocator_raw_alloc,
        free=core._cuda_cudaCachingAllocator_raw_delete,
    )
