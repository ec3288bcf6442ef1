"""Loads the op library built for the widest instruction set that this CPU runs."""

import importlib
import os
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

import torch

from batchops._torch_release import too_old

PACKAGE = Path(__file__).parent


def library_path(stem: str) -> Path:
    return PACKAGE / (stem + EXTENSION_SUFFIXES[0])


def _require_built(stem: str) -> Path:
    if not (path := library_path(stem)).exists():
        raise ImportError(
            f"batchops is not built for this Python: {path} is missing. In the checkout, run "
            "`pip install .`, or `pip install --editable .` to import it from where it lies."
        )
    return path


if _fault := too_old(torch.__version__):  # the loader would only name a missing symbol
    raise ImportError(_fault)

_require_built("_C")
SUPPORTED_ISAS: list[str] = importlib.import_module("batchops._C").supported_isas()
ISA = os.environ.get("BATCHOPS_ISA") or SUPPORTED_ISAS[-1]
if ISA not in SUPPORTED_ISAS:
    raise ImportError(f"BATCHOPS_ISA is {ISA!r}, but this CPU runs only {SUPPORTED_ISAS}")

torch.ops.load_library(str(_require_built(f"_ops_{ISA}")))

ops = torch.ops.batchops
