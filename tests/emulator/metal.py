"""Stands in for torch.mps.compile_shader, and enforces Metal's binding rules."""

import ctypes
import functools
import itertools
import re
import struct
import types

import torch

from emulator import host

MOST_BUFFERS, MOST_CONSTANT_BYTES = 31, 4096

POSITIONS = {
    "thread_position_in_threadgroup": "emulator::thread_index()",
    "threadgroup_position_in_grid": "emulator::block_index()",
    "threadgroups_per_grid": "emulator::block_count()",
    "threads_per_threadgroup": "emulator::block_size()",
}
KERNEL = re.compile(
    r"\[\[max_total_threads_per_threadgroup\((\w+)\)\]\]\s*kernel\s+void\s+(\w+)\s*\(([^{]*)\)\s*\{"
)
SHARED_VARIABLE = re.compile(r"(?<=[;{])(\s*)threadgroup\s+([\w:]+)\s+(\w+)\s*(\[[^;]*\])?;")


def _as_cpp(shader):
    """Only address spaces and attributes need translating."""
    numbers = itertools.count()

    def declare(match):
        space, element, name, extent = match.groups("")
        memory = f"emulator::shared_variable({next(numbers)}, sizeof({element}{extent}))"
        return f"{space}auto& {name} = *static_cast<{element}(*){extent}>({memory});"

    shader = SHARED_VARIABLE.sub(declare, shader)
    shader = re.sub(r"\[\[[^\]]*\]\]|\b(kernel|device|threadgroup|thread)\b", "", shader)
    return re.sub(r"\bconstant\b", "const", shader)


def _entry_point(most_threads, name, parameters):
    """C functions that run a kernel and describe its buffers."""
    arguments, sizes = [], []
    for parameter in parameters.split(","):
        if attribute := re.search(r"\[\[(\w+)\]\]", parameter):
            arguments.append(POSITIONS[attribute[1]])
            continue
        pointee, kind = re.fullmatch(r"(.*)([*&])\s*\w+\s*", _as_cpp(parameter), re.DOTALL).groups()
        arguments.append(f"{'*' * (kind == '&')}static_cast<{pointee}*>(buffers[{len(sizes)}])")
        sizes.append(f"sizeof({pointee})" if kind == "&" else "0")
    return f"""
        extern "C" const size_t {name}_facts[] =
          {{{most_threads}, {len(sizes)}, {", ".join(sizes)}}};
        extern "C" void {name}_launch(void** buffers, uint32_t blocks, uint32_t threads) {{
          const auto entry = [](void** buffers) {{ {name}({", ".join(arguments)}); }};
          emulator::launch(entry, buffers, blocks, threads, 0);
        }}"""


@functools.cache
def _build(source):
    if not source.isascii():
        raise SyntaxError("the source is not ASCII")
    host.runtime()
    # Metal's words are translated after the host's own headers, which may use them otherwise.
    text = host.preprocess(
        f"#include <metal_stdlib>\nSHADER_STARTS\n{source}", "-D__METAL_VERSION__=310", "-P"
    )
    headers, shader = text.split("SHADER_STARTS")
    kernels = KERNEL.findall(shader)
    cpp = headers + _as_cpp(shader) + "".join(_entry_point(*kernel) for kernel in kernels)
    return host.link([host.compile_object(cpp, checked=True)]), [name for _, name, _ in kernels]


def _pack(value):
    """Ints travel as 8 bytes and floats as 4, alone or in a list."""
    items = list(value) if isinstance(value, (list, tuple)) else [value]
    if not items or type(items[0]) not in (int, bool, float):
        raise RuntimeError(f"unsupported argument {value!r}")
    return struct.pack(f"{len(items)}{'f' if type(items[0]) is float else 'q'}", *items)


def _run(library, name, launches, *arguments, threads, group_size):
    facts = ctypes.cast(getattr(library, f"{name}_facts"), ctypes.POINTER(ctypes.c_size_t))
    if len(arguments) > MOST_BUFFERS or len(arguments) != facts[1]:
        raise RuntimeError(
            f"{len(arguments)} arguments for {facts[1]} buffers, of {MOST_BUFFERS} at most"
        )
    if group_size > facts[0] or threads % group_size or not 0 < threads < 2**32:
        raise ValueError(f"{threads} threads in groups of {group_size}")
    regions, constants = [], []
    for argument, size in zip(arguments, facts[2 : 2 + len(arguments)], strict=True):
        if isinstance(argument, torch.Tensor):
            regions.append(host.region_of(argument))
            continue
        data = _pack(argument)
        if len(data) != size or len(data) > MOST_CONSTANT_BYTES:
            raise RuntimeError(
                f"{len(data)} bytes for a constant of {size}, of {MOST_CONSTANT_BYTES} at most"
            )
        constants.append(torch.frombuffer(bytearray(data), dtype=torch.uint8))
        regions.append(host.region_of(constants[-1], writable=False))
    buffers = host.addresses([region.begin for region in regions])
    table = host.Region(
        ctypes.addressof(buffers), ctypes.addressof(buffers) + ctypes.sizeof(buffers), False
    )
    launch = getattr(library, f"{name}_launch")
    launch.restype = None
    launches.append(name)
    if failure := host.run(
        [*regions[::-1], table], lambda: launch(buffers, threads // group_size, group_size)
    ):
        raise RuntimeError(failure)


def compiler(launches, edit=str):
    """`edit` changes the text of each shader, for tests that plant a fault."""

    def compile_shader(source):
        library, names = _build(edit(source))
        return types.SimpleNamespace(
            **{name: functools.partial(_run, library, name, launches) for name in names}
        )

    return compile_shader
