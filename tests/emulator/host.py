"""Compiles kernels for the host, and runs them under the emulator's runtime."""

import ctypes
import functools
import hashlib
import itertools
import os
import subprocess
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
CACHE = ROOT / "build" / "emulator"
GCC = ["g++", "-std=c++20", "-xc++", f"-I{HERE / 'include'}"]

_orders = itertools.cycle(range(3))


class Region(ctypes.Structure):
    _fields_ = [("begin", ctypes.c_size_t), ("end", ctypes.c_size_t), ("writable", ctypes.c_bool)]


def _gcc(arguments, text=None):
    run = subprocess.run(arguments, input=text, capture_output=True, text=True)
    if run.returncode:
        raise SyntaxError(run.stderr[:4000])
    return run.stdout


def preprocess(text, *flags):
    return _gcc([*GCC, "-E", *flags, "-"], text)


def _cached(suffix, command, text=None):
    path = CACHE / (hashlib.sha256(f"{command}{text}".encode()).hexdigest()[:24] + suffix)
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}")
        _gcc([*command, "-o", partial], text)
        partial.rename(path)
    return path


def compile_object(preprocessed, checked):
    """`checked` code reports each load and store to the runtime."""
    flags = [
        "-O2",
        "-w",
        "-fPIC",
        "-fno-strict-aliasing",
        "-fno-gnu-unique",
        "-fno-threadsafe-statics",
        *["-fsanitize=thread"] * checked,
    ]
    return _cached(".o", [*GCC, *flags, "-fpreprocessed", "-c", "-"], preprocessed)


def compile_file(path, *flags, checked=False):
    return compile_object(preprocess(f'#include "{path}"', *flags), checked)


def link(objects, mode=ctypes.RTLD_LOCAL):
    return ctypes.CDLL(str(_cached(".so", ["g++", "-shared", *objects, "-ldl"])), mode)


@functools.cache
def runtime():
    library = link(
        [compile_file(HERE / name) for name in ("runtime.cpp", "memory.cpp")], ctypes.RTLD_GLOBAL
    )
    library.emulator_failure.restype = ctypes.c_char_p
    return library


def region_of(tensor, writable=True):
    last = sum(
        (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    span = (last + 1) * tensor.element_size() if tensor.numel() else 0
    return Region(tensor.data_ptr(), tensor.data_ptr() + span, writable)


def run(regions, launch):
    """Calls launch(), whose kernel may touch only `regions`. Returns what went wrong, or ""."""
    runtime().emulator_prepare(
        (Region * len(regions))(*regions), ctypes.c_size_t(len(regions)), next(_orders)
    )
    return launch() or runtime().emulator_failure().decode()


def addresses(values):
    return (ctypes.c_void_p * len(values))(*values)
