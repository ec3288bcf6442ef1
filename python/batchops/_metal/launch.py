"""The MPS kernel of `batchops::_launch`."""

import functools
import threading
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

# The files of metal/, with their includes pasted in by setup.py.
SHADERS = Path(__file__).with_name("shaders")

# torch's caches of Metal pipelines have no lock of their own.
_lock = threading.Lock()


@functools.cache
def _library(stem: str) -> Any:
    return torch.mps.compile_shader((SHADERS / f"{stem}.metal").read_text())


@functools.cache
def _kernel(name: str) -> Any:
    return getattr(_library(name.partition("_")[0]), name)


def launch(
    kernel: str, buffers: list[Tensor], params: Tensor, blocks: int, threads: int, _shared: int
) -> str:
    try:
        with _lock:
            _kernel(kernel)(*buffers, params.tolist(), threads=blocks * threads, group_size=threads)
    except (SyntaxError, RuntimeError, ValueError) as error:
        return f"the Metal kernel {kernel} failed: {error}"
    return ""
