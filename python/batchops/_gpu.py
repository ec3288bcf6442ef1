"""Connects the op library's one GPU op, `_launch`, to the back ends that this install has."""

from typing import Any

import torch

from batchops._native import library_path
from batchops._op_rules import pass_through

CUDA_REBUILD_ADVICE = (
    "batchops was built without CUDA kernels for this torch. Install the CUDA toolkit (nvcc) of "
    f"the major release that torch was built for ({torch.version.cuda}), then run "
    "`pip install --no-build-isolation --no-deps --force-reinstall .` in the batchops checkout"
)
BACK_ENDS = ["cpu"]

_library = torch.library.Library("batchops", "IMPL")

# A launch takes memory as it lies. Its callers have dealt with gradients and lazy signs.
pass_through(["_launch"], "Autograd", "Conjugate", "Negative")


def _launch_without_kernels(*_: Any) -> str:
    return CUDA_REBUILD_ADVICE


if (
    torch.version.cuda
    and (_cuda := library_path(f"_cuda{torch.version.cuda.split('.')[0]}")).exists()
):
    torch.ops.load_library(str(_cuda))
    BACK_ENDS.append("cuda")
else:
    _library.impl("_launch", _launch_without_kernels, "CUDA")

if torch.backends.mps.is_built():  # unlike is_available, this starts no GPU
    from batchops._metal.dispatch import register_ops

    register_ops(_library, "MPS")
    BACK_ENDS.append("mps")
