"""Builds the pybind11 module, and the op library once for each instruction set."""

import platform
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from torch.utils import cpp_extension

CSRC = Path("csrc")

# Each instruction set gets a library of its own, so the linker cannot merge an inline function
# compiled for a wider set into code that must run on a narrower one. csrc/module/isa.cpp tests
# the CPU for these same features.
AVX2 = ["-mavx2", "-mfma", "-mbmi", "-mbmi2"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
ISA_FLAGS: dict[str, list[str]] = (
    {"baseline": [], "avx2": AVX2, "avx512": AVX512}
    if platform.machine() == "x86_64"
    else {"neon" if platform.machine() in ("arm64", "aarch64") else "baseline": []}
)

COMPILE_FLAGS = [
    "-std=c++20",
    "-O3",
    "-g0",
    "-Wall",
    "-Wextra",
    "-fvisibility=hidden",
    "-ffp-contract=fast",
    "-fno-math-errno",
]
OLDEST_TORCH_ABI = "0x020b000000000000"  # 2.11


def sources(*folders: str) -> list[str]:
    return sorted(str(path) for folder in folders for path in (CSRC / folder).rglob("*.cpp"))


def extension(name: str, files: list[str], flags: list[str], **options: object) -> Extension:
    return Extension(
        f"batchops.{name}",
        files,
        depends=sorted(str(path) for path in CSRC.rglob("*.h")),
        extra_compile_args=[*COMPILE_FLAGS, f"-I{CSRC.resolve()}", *flags],
        language="c++",
        **options,
    )


def op_library(isa: str) -> Extension:
    torch_headers = [f"-isystem{path}" for path in cpp_extension.include_paths()]
    return extension(
        f"_ops_{isa}",
        sources("ops", "plan", "cpu"),
        [*ISA_FLAGS[isa], *torch_headers, f"-DTORCH_TARGET_VERSION={OLDEST_TORCH_ABI}"],
        libraries=["torch_cpu"],
        library_dirs=cpp_extension.library_paths(),
    )


class BuildEachApart(cpp_extension.BuildExtension):
    """Gives each extension its own object folder, since they compile the same sources."""

    def build_extension(self, ext: Extension) -> None:
        shared = self.build_temp
        self.build_temp = str(Path(shared, ext.name))
        try:
            super().build_extension(ext)
        finally:
            self.build_temp = shared


if sys.platform == "win32":
    sys.exit("batchops needs GCC or Clang on Linux or macOS; on Windows, install it under WSL.")

setup(
    ext_modules=[
        extension("_C", sources("module"), [f"-isystem{pybind11.get_include()}"]),
        *map(op_library, ISA_FLAGS),
    ],
    cmdclass={"build_ext": BuildEachApart},
)
