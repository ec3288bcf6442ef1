"""The memory that one call takes at its peak, whichever library allocates it."""

import ctypes
import platform
import re
from pathlib import Path

import torch


def peak_bytes(call, device):
    """Includes the result. None where it cannot be measured."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    if device.type != "cpu" or platform.libc_ver()[0] != "glibc":
        return None
    ctypes.CDLL(None).malloc_trim(0)  # or the call would reuse pages that are already resident
    Path("/proc/self/clear_refs").write_text("5")
    before = _resident_peak()
    _result = call()
    return max(_resident_peak() - before, 0)


def _resident_peak():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
