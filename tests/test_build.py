"""A build that cannot work stops at once, and says what to install."""

import os
import subprocess
import sys

import pytest

pytest.importorskip("pybind11")


@pytest.fixture
def last_words(pytestconfig, tmp_path):
    def build(before="", **environment):
        code = f"import runpy, sysconfig, torch\n{before}\nrunpy.run_path('setup.py')"
        run = subprocess.run(
            [sys.executable, "-c", code, "build_ext", "--build-lib", tmp_path],
            cwd=pytestconfig.rootpath,
            env=os.environ | environment,
            capture_output=True,
            text=True,
        )
        assert run.returncode == 1
        return run.stderr.splitlines()[-1]

    return build


def test_an_old_torch(last_words):
    assert "needs torch 2.11 or later, but found 2.9.1" in last_words("torch.__version__ = '2.9.1'")


def test_a_missing_compiler(last_words):
    assert "needs a C++ compiler, but absent++ was not found" in last_words(CXX="absent++")


def test_a_compiler_without_cpp20(last_words, tmp_path):
    old = tmp_path / "old++"
    old.write_text('#!/bin/sh\nexec c++ "$@" -std=c++17\n')
    old.chmod(0o755)
    assert f"needs C++20, which {old} cannot compile" in last_words(CXX=str(old))


def test_missing_python_headers(last_words, tmp_path):
    hide = f"""
get_path = sysconfig.get_path
sysconfig.get_path = lambda name, *more, **options: (
    {str(tmp_path)!r} if name == "include" else get_path(name, *more, **options)
)"""
    assert "needs Python's headers" in last_words(hide)
