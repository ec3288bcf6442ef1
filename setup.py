"""Builds the pybind11 module, the op library for each instruction set, and the GPU back ends."""

import os
import platform
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import torch

if sys.platform == "win32":
    sys.exit("batchops needs GCC or Clang on Linux or macOS; on Windows, install it under WSL.")
if fault := runpy.run_path("python/batchops/_torch_release.py")["too_old"](torch.__version__):
    sys.exit(fault)

# After those checks, because an old torch may fail to import its own build tools.
import pybind11
from setuptools import Extension, setup
from torch.utils import cpp_extension

# torch compiles with this default, and setuptools would link with the one that built Python.
os.environ["CXX"] = os.environ.get("CXX") or "c++"
# ninja lies here, which is not on PATH in an environment that was never activated.
os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])

CSRC, CUDA, METAL = Path("csrc"), Path("cuda"), Path("metal")

# Each instruction set gets a library of its own, so the linker cannot merge an inline function
# compiled for a wider set into code that must run on a narrower one. csrc/module/isa.cpp tests
# the CPU for these same features.
AVX2 = ["-mavx2", "-mfma", "-mbmi", "-mbmi2", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
ISA_FLAGS: dict[str, list[str]] = (
    {"baseline": [], "avx2": AVX2, "avx512": AVX512}
    if platform.machine() == "x86_64"
    else {"neon" if platform.machine() in ("arm64", "aarch64") else "baseline": []}
)
# Not BATCHOPS_ISA, which may be set for running, and must not then narrow an install.
ONLY_ISA = os.environ.get("BATCHOPS_BUILD_ISA")
if ONLY_ISA and ONLY_ISA not in ISA_FLAGS:
    sys.exit(f"BATCHOPS_BUILD_ISA is {ONLY_ISA!r}, but must be one of {list(ISA_FLAGS)}")
BUILT_ISAS = [ONLY_ISA] if ONLY_ISA else list(ISA_FLAGS)

COMMON_FLAGS = ["-std=c++20", "-O3", f"-I{CSRC.resolve()}"]
HOST_FLAGS = [*COMMON_FLAGS, "-g0", "-Wall", "-Wextra", "-fvisibility=hidden"]
KERNEL_FLAGS = [*HOST_FLAGS, "-ffp-contract=fast", "-fno-math-errno"]
TORCH_FLAGS = [
    "-O2",
    "-DTORCH_TARGET_VERSION=0x020b000000000000",  # the stable ABI of torch 2.11
    *(f"-isystem{path}" for path in cpp_extension.include_paths()),
]
CUDA_ARCHITECTURES = "7.5;8.0;8.6;9.0+PTX"  # later cards compile the PTX when they first run

# The newest parts of the language and its library that csrc uses.
CPP20_PROBE = """
#include <algorithm>
#include <bit>
#include <span>
auto f(std::span<double> s) { return []<int>(double x) { return std::bit_cast<long long>(x); }; }
auto g(std::span<double> s) { return std::ranges::count(s, 0.0); }
"""


def sources(*folders: Path, pattern: str = "*.cpp") -> list[str]:
    return sorted(str(path) for folder in folders for path in folder.rglob(pattern))


def require_toolchain() -> None:
    """Says what to install, where the build would end in pages of errors."""
    compiler = os.environ["CXX"]
    command = shlex.split(f"{compiler} {os.environ.get('CXXFLAGS', '')}")
    advice = (
        "Install GCC 11 or Clang 13 or later (`apt install g++`, `dnf install gcc-c++`, "
        "`xcode-select --install`), or set CXX to one."
    )
    if not shutil.which(command[0]):
        sys.exit(f"batchops needs a C++ compiler, but {command[0]} was not found. {advice}")

    command += ["-std=c++20", f"-I{sysconfig.get_path('include')}", "-fsyntax-only", "-xc++", "-"]
    faults = {
        CPP20_PROBE: f"batchops needs C++20, which {compiler} cannot compile. {advice}",
        "#include <Python.h>": "batchops needs Python's headers, but Python.h cannot be included. "
        "Install them (`apt install python3-dev`, `dnf install python3-devel`).",
    }
    for source, fault in faults.items():
        probe = subprocess.run(command, input=source, capture_output=True, text=True)
        if probe.returncode:
            sys.exit(probe.stderr + fault)


def op_library(isa: str) -> Extension:
    return Extension(
        f"batchops._ops_{isa}",
        sources(CSRC / "cpu"),
        extra_compile_args=[*KERNEL_FLAGS, *ISA_FLAGS[isa]],
        libraries=["torch_cpu"],
        library_dirs=cpp_extension.library_paths(),
    )


def find_cuda_toolkit() -> Path | None:
    """Asks nvcc, because the one on PATH may be a wrapper that lives outside its toolkit."""
    nvcc = Path(cpp_extension.CUDA_HOME or "", "bin", "nvcc")
    if not (torch.version.cuda and nvcc.is_file()):
        return None
    steps = subprocess.run([nvcc, "--dryrun", "-E", "empty.cu"], capture_output=True, text=True)
    top = re.search(r"^#\$ TOP=(.+)$", steps.stderr, re.MULTILINE)
    return Path(top[1] if top else cpp_extension.CUDA_HOME)


def cuda_library(toolkit: Path) -> Extension:
    """Named for its CUDA release, so that a torch built for another does not load it."""
    os.environ.setdefault("TORCH_CUDA_ARCH_LIST", CUDA_ARCHITECTURES)
    return Extension(
        f"batchops._cuda{torch.version.cuda.partition('.')[0]}",
        sources(CUDA) + sources(CUDA, pattern="*.cu"),
        extra_compile_args={
            "cxx": [*HOST_FLAGS, *TORCH_FLAGS, "-DUSE_CUDA", f"-isystem{toolkit / 'include'}"],
            "nvcc": [*COMMON_FLAGS, "-Xcompiler=-fvisibility=hidden", "-Xptxas=--warn-on-spills"],
        },
        libraries=["torch_cpu", "torch_cuda", "cudart"],
        library_dirs=[*cpp_extension.library_paths(), str(toolkit / "lib64"), str(toolkit / "lib")],
        optional=True,
    )


def with_includes_pasted(source: Path, seen: set[Path]) -> str:
    """Apple's compiler is handed one string, and cannot open the project's headers."""

    def paste(include: re.Match[str]) -> str:
        header = next(path for root in (METAL, CSRC) if (path := root / include[1]).exists())
        return "" if header in seen else with_includes_pasted(header, seen)

    seen.add(source)
    text = source.read_text().replace("#pragma once\n", "")
    return re.sub(r'^#include "(.+)"$', paste, text, flags=re.MULTILINE)


class Build(cpp_extension.BuildExtension):
    def finalize_options(self) -> None:
        super().finalize_options()
        # One fixed folder lets ninja skip what has not changed, under pip too.
        self.objects = Path("build", "objects", sys.implementation.cache_tag)
        self.force = True

    def run(self) -> None:
        require_toolchain()
        if ONLY_ISA:
            print(f"warning: batchops is built for {ONLY_ISA} only", file=sys.stderr)
        super().run()
        for isa in ISA_FLAGS.keys() - BUILT_ISAS:  # or an earlier build's library could be loaded
            Path(self.get_ext_fullpath(f"batchops._ops_{isa}")).unlink(missing_ok=True)
        shaders = Path(self.get_ext_fullpath("batchops._C")).parent / "_metal" / "shaders"
        shutil.rmtree(shaders, ignore_errors=True)
        shaders.mkdir(parents=True)
        for source in METAL.glob("*.metal"):
            (shaders / source.name).write_text(with_includes_pasted(source, set()))

    def build_extensions(self) -> None:
        # Python's own link flags may name its folder on this machine, which a wheel must not keep.
        rpaths = re.findall(r"-Wl,-rpath\S+", sysconfig.get_config_var("LDSHARED"))
        for linker in (self.compiler.linker_so, self.compiler.linker_so_cxx):
            linker[:] = [flag for flag in linker if flag not in rpaths]
        everything = self.extensions
        self.extensions = for_cpu = [ext for ext in everything if not ext.optional]
        super().build_extensions()
        try:
            self.extensions = [ext for ext in everything if ext.optional]
            super().build_extensions()
        except RuntimeError as error:  # a toolkit that does not suit must not cost the CPU install
            print(f"warning: batchops is built without CUDA: {error}", file=sys.stderr)
            everything = for_cpu
        self.extensions = everything

    def build_extension(self, ext: Extension) -> None:
        if ext.name.startswith("batchops._ops_"):
            # The glue and the planners hold no vector code, so every instruction set shares them.
            ext.extra_objects = self.compiler.compile(
                sources(CSRC / "abi", CSRC / "ops", CSRC / "plan"),
                output_dir=str(self.objects / "glue"),
                extra_postargs=[*HOST_FLAGS, *TORCH_FLAGS],
            )
        self.build_temp = str(self.objects / ext.name)
        super().build_extension(ext)


setup(
    ext_modules=[
        Extension(
            "batchops._C",
            sources(CSRC / "module"),
            extra_compile_args=[*HOST_FLAGS, f"-isystem{pybind11.get_include()}"],
        ),
        *map(op_library, BUILT_ISAS),
        *([cuda_library(toolkit)] if (toolkit := find_cuda_toolkit()) else []),
    ],
    cmdclass={"build_ext": Build},
)
