"""Runs the unmodified GPU kernels, and their real launch planning, on CPU tensors.

It checks bounds, alignment, barriers and races in shared memory, in a different thread order at
each launch. It says nothing about speed, register limits or a GPU compiler's own faults.
"""

import contextlib
import sys
from unittest import mock

import pytest
import torch

from batchops._metal import dispatch, launch
from emulator import cuda, metal

_route = torch.ops.batchops._route_cpu_tensors_to


@contextlib.contextmanager
def emulate(platform, **options):
    """Makes CPU tensors play "cuda" or "metal" ones. Yields the kernels launched, by name."""
    if sys.platform != "linux":
        pytest.skip("the emulator needs Linux and GCC")
    launches = []

    def run_on_cpu(native, arguments):
        _route("cpu")
        try:
            return native(*arguments)
        finally:
            _route(platform)

    with contextlib.ExitStack() as stack:
        library = stack.enter_context(torch.library._scoped_library("batchops", "IMPL"))
        if platform == "cuda":
            library.impl("_launch", cuda.launcher(launches, **options), "CPU")
        else:
            compile_shader = metal.compiler(launches, **options)
            stack.enter_context(mock.patch("torch.mps.compile_shader", compile_shader))
            stack.enter_context(mock.patch.object(dispatch, "run_on_cpu", run_on_cpu))
            for cache in (launch._library, launch._kernel):
                stack.callback(cache.cache_clear)
            dispatch.register_ops(library, "CPU")
        _route(platform)
        stack.callback(_route, "cpu")
        yield launches
