"""Which devices a run may use."""

import ctypes
import re
import sys

from terrain.errors import TerrainError


def pick_devices(request: str = "auto") -> list[str]:
    """Resolve `auto`, `cpu`, `cuda` (every GPU), `cuda:N`, or `torch-cpu` (the GPU's code, on the CPU)."""
    if request in ("cpu", "torch-cpu"):
        return [request]
    if not re.fullmatch(r"auto|cuda(:\d+)?", request):
        raise TerrainError(f"unknown device {request!r}. Choose auto, cpu, cuda or cuda:N")
    gpus = [f"cuda:{index}" for index in range(_gpu_count())]
    if request == "auto":
        return gpus or ["cpu"]
    if not gpus:
        raise TerrainError(f"--device {request} needs a CUDA GPU, and torch finds none. Use --device cpu")
    if request != "cuda" and request not in gpus:
        raise TerrainError(f"there is no GPU {request}. Choose from: {', '.join(gpus)}")
    return gpus if request == "cuda" else [request]


def pick_device(request: str = "auto") -> str:
    """Choose one torch device.

    Args:
        request: `auto`, `cpu`, `cuda` or `cuda:N`. One that is not there is a `TerrainError`.

    Returns:
        Its name.

    Example:
        >>> terrain.pick_device("cpu")
        'cpu'
    """
    return pick_devices(request)[0].removeprefix("torch-")


def free_memory(card: str) -> int | None:
    """The bytes that tasks can take on a GPU; None if it does not even answer, as a full one may not."""
    import torch

    try:
        cached = torch.cuda.memory_reserved(card) - torch.cuda.memory_allocated(card)
        return torch.cuda.mem_get_info(card)[0] + cached
    except RuntimeError, AssertionError:
        return None


def card_failed(error: BaseException) -> bool:
    """Whether a GPU is at fault, and not the code: cuBLAS and cuSOLVER report a full one as a `RuntimeError`."""
    import torch

    if isinstance(error, MemoryError | torch.OutOfMemoryError | torch.AcceleratorError):
        return True
    named = re.search("cuda|cublas|cusolver|nvidia", str(error), re.IGNORECASE)
    return isinstance(error, RuntimeError) and bool(named) and "same device" not in str(error)


def _gpu_count() -> int:
    try:  # without a driver there is no need to spend a second on importing torch
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return 0
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0
