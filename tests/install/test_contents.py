"""The sdist and the wheel hold what git tracks and what the build makes, and nothing else."""

import re
import subprocess
import sys
import tarfile
import zipfile

import pytest

from batchops._native import SUPPORTED_ISAS


@pytest.fixture
def tracked(pytestconfig):
    names = subprocess.check_output(["git", "ls-files"], cwd=pytestconfig.rootpath, text=True)
    return set(names.splitlines())


@pytest.fixture
def unpacked(wheel, tmp_path):
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path)
    return tmp_path


def test_the_sdist_is_the_checkout(sdist, tracked):
    with tarfile.open(sdist) as archive:
        held = {member.name.partition("/")[2] for member in archive if member.isfile()}
    sources = {name for name in held if ".egg-info/" not in name} - {"PKG-INFO", "setup.cfg"}
    assert sources == {name for name in tracked if not name.startswith((".ci/", ".git"))}


def test_the_wheel_is_the_package_with_its_shaders_and_libraries(unpacked, tracked):
    held = {str(p.relative_to(unpacked)) for p in unpacked.rglob("*") if p.is_file()}
    libraries = {name for name in held if name.endswith(".so")}
    package = {name.removeprefix("python/") for name in tracked if name.startswith("python/")}
    shaders = {
        name.replace("metal/", "batchops/_metal/shaders/")
        for name in tracked
        if name.endswith(".metal")
    }
    assert {name for name in held - libraries if ".dist-info/" not in name} == package | shaders
    assert {"batchops/py.typed", "batchops/_C.pyi"} <= held
    stems = {re.split(r"[/.]", name)[1] for name in libraries}
    assert stems >= {"_C", *(f"_ops_{isa}" for isa in SUPPORTED_ISAS)}


@pytest.mark.skipif(sys.platform != "linux", reason="reads ELF files")
def test_the_libraries_look_for_nothing_on_the_machine_that_built_them(unpacked):
    dynamic = subprocess.check_output(["readelf", "-d", *unpacked.rglob("*.so")], text=True)
    assert "libtorch_cpu.so" in dynamic
    assert re.findall(r"\((?:RPATH|RUNPATH)\).*|\(NEEDED\).*/.*", dynamic) == []
