"""What importing batchops does not do, and what it says when it cannot work."""

import os
import shutil
import subprocess
import sys

import pytest

from batchops._native import PACKAGE
from batchops._torch_release import too_old

WATCHED_IMPORT = """
import sys, torch

def refuse(*arguments):
    sys.exit("the import asked for a GPU")

torch.cuda.is_available = torch.cuda.device_count = torch.cuda._lazy_init = refuse
torch.backends.mps.is_available = torch.accelerator.is_available = refuse
before = set(sys.modules)
import batchops
assert not torch.cuda.is_initialized()
print(*set(sys.modules) - before)
"""


def python(code, **environment):
    return subprocess.run(
        [sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True
    )


def test_importing_starts_no_gpu_and_loads_nothing_heavy():
    run = python(WATCHED_IMPORT)
    assert run.returncode == 0, run.stderr
    added = set(run.stdout.split())
    light = {"batchops", "numpy", *sys.stdlib_module_names}
    assert "batchops" in added
    assert {name for name in added if name.partition(".")[0] not in light} == set()


@pytest.mark.parametrize("version", ["1.13.1", "2.2.0+cpu", "2.9.1+cu128", "2.10.0a0+git1f2e3d4"])
def test_an_old_torch_is_named(version):
    assert f"needs torch 2.11 or later, but found {version}." in too_old(version)


@pytest.mark.parametrize(
    "version", ["2.11.0", "2.11.0a0+git70d99e9", "2.11.0.dev20260201+cpu", "2.100.0", "3.0"]
)
def test_releases_and_their_previews_are_accepted(version):
    assert too_old(version) is None


def test_importing_under_an_old_torch_says_so():
    run = python("import torch; torch.__version__ = '2.10.0'; import batchops")
    assert "ImportError: batchops needs torch 2.11 or later, but found 2.10.0" in run.stderr


@pytest.mark.parametrize("missing", ["*.so", "_ops_*.so"])
def test_importing_an_unbuilt_checkout_says_how_to_build(missing, tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "batchops", ignore=shutil.ignore_patterns(missing))
    last_line = python("import batchops", PYTHONPATH=str(tmp_path)).stderr.splitlines()[-1]
    assert last_line.startswith("ImportError: batchops is not built") and "pip install" in last_line
