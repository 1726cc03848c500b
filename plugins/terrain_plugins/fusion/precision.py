"""The number format that is fastest on a device."""

import torch


def fast_dtype(device: str) -> torch.dtype:
    """bfloat16 where the hardware computes in it. Emulated, it is slower than float32."""
    if device == "cpu":
        capabilities = torch.cpu.get_capabilities()
        native = any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16"))
        return torch.bfloat16 if native else torch.float32
    return torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8, 0) else torch.float16


def mixed_precision(device: str) -> torch.autocast:
    dtype = fast_dtype(device)
    enabled = dtype != torch.float32
    return torch.autocast(torch.device(device).type, dtype if enabled else None, enabled)
