"""Which dtype to compute in, and what the device makes of it."""

import difflib
import platform

import torch

from hookloop import EngineError

_NAMES = ("auto", "bfloat16", "float16", "float32")
_ALIASES = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32", "float": "float32"}


def dtype_name(dtype: str | torch.dtype) -> str:
    """The one spelling of the `dtype` option that a config file can hold."""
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
    if device.type == "cuda":
        with torch.cuda.device(device):
            return bool(torch.cuda.is_bf16_supported(including_emulation=emulated))
    if device.type == "mps":
        return torch.backends.mps.is_macos_or_newer(14, 0)
    return True


def slow_on_this_cpu(dtype: torch.dtype) -> bool:
    """Whether matrix products in this dtype are emulated."""
    if dtype is torch.float32:
        return False
    if not torch.backends.mkldnn.is_available():
        return True
    if dtype is torch.float16:
        return not torch.ops.mkldnn._is_mkldnn_fp16_supported()
    if platform.machine().lower() in ("x86_64", "amd64"):
        # oneDNN's own answer is yes for any CPU with AVX-512, on which it emulates bfloat16.
        return not (torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())
    return not torch.ops.mkldnn._is_mkldnn_bf16_supported()
