"""Device capabilities, and the numeric precision that follows from them."""

import os
import platform
import shutil
from functools import cache
from importlib.util import find_spec

import torch

from wsod.config.settings import Precision


def get_default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def resolve_precision(precision: Precision, device: torch.device) -> Precision:
    """Resolve ``auto`` to bf16 with hardware support, else int8. Off x86 CPUs, int8 is fp32."""
    if precision == "auto":
        if device.type == "cuda":
            has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        else:
            has_bf16 = torch.cpu.get_capabilities().get("avx512_bf16", False)
        precision = "bf16" if has_bf16 else "int8"
    if precision != "int8" or (device.type == "cpu" and platform.machine() in ("x86_64", "AMD64")):
        return precision
    return "fp32"


@cache
def has_triton(device: torch.device) -> bool:
    """Triton needs compute capability 7.0 or later, and a C compiler to build its launchers."""
    return bool(
        device.type == "cuda"
        and torch.cuda.get_device_capability(device) >= (7, 0)
        and (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang"))
        and find_spec("triton")
    )


def create_autocast(precision: Precision, device: torch.device) -> torch.autocast:
    """Return an autocast context, enabled only for bf16. int8 replaces layers instead."""
    if precision == "auto":  # a caller under torch.compile resolves it beforehand
        precision = resolve_precision(precision, device)
    return torch.autocast(device.type, torch.bfloat16, precision == "bf16", cache_enabled=False)
