"""Stands in for cuda/launch.cpp, the one CUDA file that needs a CUDA build of torch."""

import ctypes
import functools

from emulator import host

INCLUDES = [f"-I{host.ROOT / 'csrc'}", f"-I{host.ROOT / 'cuda'}"]


@functools.cache
def _preprocessed(path):
    return host.preprocess(f'#include "{path}"', *INCLUDES)


@functools.cache
def _library(sources, edit):
    host.runtime()
    kernels = [host.compile_object(edit(_preprocessed(path)), checked=True) for path in sources]
    library = host.link([host.compile_file(host.HERE / "cuda_api.cpp", *INCLUDES), *kernels])
    library.emulator_launch_cuda.restype = ctypes.c_char_p
    return library


def launcher(launches, sources=None, edit=str):
    """`edit` changes the text of the sources, for tests that plant a fault."""
    library = _library(tuple(sources or sorted((host.ROOT / "cuda").glob("*.cu"))), edit)

    def launch(kernel, buffers, params, blocks, threads, shared_bytes):
        launches.append(kernel)
        call = functools.partial(
            library.emulator_launch_cuda,
            kernel.encode(),
            host.addresses([buffer.data_ptr() for buffer in buffers]),
            ctypes.c_size_t(len(buffers)),
            ctypes.c_void_p(params.data_ptr()),
            ctypes.c_size_t(params.nbytes),
            blocks,
            threads,
            shared_bytes,
        )
        return host.run([host.region_of(buffer) for buffer in buffers], lambda: call().decode())

    return launch
