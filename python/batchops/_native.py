"""Loads the op library built for the widest instruction set that this CPU runs."""

import os
import sysconfig
from pathlib import Path

import torch

from batchops import _C

SUPPORTED_ISAS = _C.supported_isas()
ISA = os.environ.get("BATCHOPS_ISA") or SUPPORTED_ISAS[-1]
if ISA not in SUPPORTED_ISAS:
    raise ImportError(f"BATCHOPS_ISA is {ISA!r}, but this CPU runs only {SUPPORTED_ISAS}")


def library_path(stem: str) -> Path:
    return Path(_C.__file__).with_name(stem + sysconfig.get_config_var("EXT_SUFFIX"))


torch.ops.load_library(str(library_path(f"_ops_{ISA}")))

ops = torch.ops.batchops
