"""What a build makes. One that cannot work stops at once, and says what to install."""

import os
import subprocess
import sys

import pytest

from batchops._native import SUPPORTED_ISAS, library_path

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


def test_an_unknown_instruction_set(last_words):
    assert "BATCHOPS_BUILD_ISA is 'avx9', but must be" in last_words(BATCHOPS_BUILD_ISA="avx9")


@pytest.mark.parametrize("variable", ["BATCHOPS_BUILD_ISA", "BATCHOPS_ISA"])
def test_only_its_own_variable_narrows_a_build(pytestconfig, tmp_path, variable):
    (package := tmp_path / "batchops").mkdir()
    libraries = {isa: package / library_path(f"_ops_{isa}").name for isa in SUPPORTED_ISAS}
    for library in libraries.values():
        library.write_text("stale")
    without_compiling = """
import pathlib, runpy
from torch.utils.cpp_extension import BuildExtension
BuildExtension.run = lambda self: [
    pathlib.Path(self.get_ext_fullpath(ext.name)).write_text("fresh") for ext in self.extensions
]
runpy.run_path("setup.py")"""
    subprocess.run(
        [sys.executable, "-c", without_compiling, "build_ext", "--build-lib", tmp_path],
        cwd=pytestconfig.rootpath,
        env=os.environ | {"BATCHOPS_BUILD_ISA": "", variable: SUPPORTED_ISAS[0]},
        check=True,
    )
    wanted = SUPPORTED_ISAS[:1] if variable == "BATCHOPS_BUILD_ISA" else SUPPORTED_ISAS
    found = {isa: library.read_text() for isa, library in libraries.items() if library.exists()}
    assert found == dict.fromkeys(wanted, "fresh")
