"""Runs the kernel tests again on each instruction set that this process did not load."""

import os
import subprocess
import sys

import pytest
import torch

from batchops._native import ISA, SUPPORTED_ISAS


def python(isa, *arguments, **options):
    environment = os.environ | {"BATCHOPS_ISA": isa}
    return subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True, **options
    )


@pytest.mark.kernels
def test_the_library_loaded_is_the_one_asked_for():
    wanted = os.environ.get("BATCHOPS_ISA") or SUPPORTED_ISAS[-1]
    (library,) = (path for path in torch.ops.loaded_libraries if "_ops_" in path)
    assert f"_ops_{wanted}." in library


@pytest.mark.parametrize("isa", [isa for isa in SUPPORTED_ISAS if isa != ISA])
def test_kernels_pass_on(isa, pytestconfig):
    run = python(isa, "-m", "pytest", "-q", "-m", "kernels and not slow", cwd=pytestconfig.rootpath)
    assert run.returncode == 0, run.stdout[-4000:] + run.stderr[-4000:]


def test_an_instruction_set_that_cannot_run_is_refused():
    assert "BATCHOPS_ISA is 'avx9'" in python("avx9", "-c", "import batchops").stderr
