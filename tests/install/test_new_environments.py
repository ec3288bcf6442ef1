"""Installs into new environments, outside the checkout. $TORCH picks the release for them."""

import os
import shutil
import subprocess
import sys

import pytest

BUILD_TOOLS = ["setuptools>=77", "pybind11", "ninja", "numpy"]
TYPED_PROGRAM = """
import torch
import batchops

rows, inverse = batchops.randperm_batched(4, 9, return_inverse=True)
reveal_type(inverse)
reveal_type(batchops.shuffle_weights_(torch.nn.Linear(2, 2)))
batchops.shuffle(rows, 1, seed="one")
"""


@pytest.fixture
def python(tmp_path, monkeypatch):
    """Runs the Python of a new environment that has torch, and returns what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    subprocess.check_call([sys.executable, "-m", "venv", "venv"])

    def python(*arguments):
        return subprocess.check_output([tmp_path / "venv/bin/python", *arguments], text=True)

    python("-m", "pip", "install", "--no-compile", os.environ.get("TORCH", "torch"))
    yield python
    shutil.rmtree(tmp_path / "venv")  # pytest would keep these gigabytes


def assert_the_demo_passes(python):
    assert python("-m", "batchops", "demo").count("  ok: ") == 2


def test_the_wheel_runs_and_is_typed(python, wheel, tmp_path):
    python("-m", "pip", "install", wheel, "mypy")
    assert_the_demo_passes(python)

    (tmp_path / "program.py").write_text(TYPED_PROGRAM)
    with pytest.raises(subprocess.CalledProcessError) as mypy:
        python("-m", "mypy", "--strict", "program.py")
    tensor, names, wrong_seed, summary = mypy.value.output.splitlines()
    assert 'Tensor"' in tensor and "list[" in names
    assert 'Argument "seed" to "shuffle" has incompatible type "str"' in wrong_seed
    assert summary.startswith("Found 1 error")


def test_the_sdist_builds_against_the_torch_present(python, sdist):
    python("-m", "pip", "install", *BUILD_TOOLS)
    python("-m", "pip", "install", "--no-build-isolation", "--no-cache-dir", sdist)
    assert_the_demo_passes(python)


def test_the_last_commit_builds_in_isolation_from_its_git_url(python, pytestconfig):
    python("-m", "pip", "install", f"git+{pytestconfig.rootpath.as_uri()}")
    assert_the_demo_passes(python)
