"""Choosing the dtype for autocast, by the option and by what the device supports."""

import difflib

import torch

from hookloop import EngineError

_NAMES = ("auto", "bfloat16", "float16", "float32")
_ALIASES = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32", "float": "float32"}
_CPU_INSTRUCTIONS = {
    torch.bfloat16: ("avx512_bf16", "amx_bf16", "avx_ne_convert", "bf16"),
    torch.float16: ("avx512_fp16", "amx_fp16", "avx_ne_convert", "fp16_arith"),
}


def dtype_name(dtype: str | torch.dtype) -> str:
    """The canonical name for the `dtype` option, such as "bfloat16" for "bf16"."""
    name = str(dtype).lower().removeprefix("torch.")
    name = _ALIASES.get(name, name)
    if name not in _NAMES:
        hint = "".join(f"; did you mean {near!r}?" for near in difflib.get_close_matches(name, _NAMES, n=1))
        raise ValueError(f"amp: dtype must be one of {', '.join(_NAMES)}, not {dtype!r}{hint}")
    return name


def choose(name: str, device: torch.device) -> torch.dtype:
    if name == "float32":
        return torch.float32
    if not torch.amp.autocast_mode.is_autocast_available(device.type):
        raise EngineError(f"amp: torch has no autocast for the device {device.type!r}")
    if name == "float16":
        return torch.float16
    if _has_bfloat16(device, emulated=name != "auto"):
        return torch.bfloat16
    if name == "auto":
        return torch.float16
    raise EngineError(f"amp: the device {device} has no bfloat16; set amp.dtype=float16")


def _has_bfloat16(device: torch.device, *, emulated: bool) -> bool:
    # A backend that can tell answers for the current device, which the engine has made this one.
    if ask := getattr(torch.get_device_module(device), "is_bf16_supported", None):
        return bool(ask(including_emulation=emulated))
    try:
        torch.empty(1, dtype=torch.bfloat16, device=device)
    except (RuntimeError, TypeError):
        return False
    return True


def slow_on_this_cpu(dtype: torch.dtype) -> bool:
    """Whether matrix products in this dtype are known to be emulated. An older torch does not tell."""
    if dtype is torch.float32 or not hasattr(torch.cpu, "get_capabilities"):
        return False
    capabilities = torch.cpu.get_capabilities()
    native = any(capabilities.get(name) for name in _CPU_INSTRUCTIONS[dtype])
    return not (native and torch.backends.mkldnn.is_available())
