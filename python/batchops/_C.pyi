from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np
import numpy.typing as npt

def supported_isas() -> list[str]: ...

class Op:
    CONSTANT: ClassVar[Op]
    CALL: ClassVar[Op]
    APPLY: ClassVar[Op]
    ATTRIBUTE: ClassVar[Op]
    CLASS_ATTRIBUTE: ClassVar[Op]
    ITEM: ClassVar[Op]
    CELL: ClassVar[Op]
    TYPE: ClassVar[Op]
    VARS: ClassVar[Op]
    FUNCTION: ClassVar[Op]
    ELEMENTS: ClassVar[Op]
    VALUES: ClassVar[Op]
    ABSENT: ClassVar[Op]
    IS: ClassVar[Op]
    IS_REFERENT: ClassVar[Op]
    HAS_TYPE: ClassVar[Op]
    EQUALS: ClassVar[Op]
    SAME: ClassVar[Op]

class Guards:
    def __init__(
        self,
        arguments: int,
        steps: list[tuple[Op, int, Any]],
        distinct: list[int],
        fetched: list[int],
    ) -> None: ...
    def hold(self, *arguments: object) -> bool: ...

class GuardedCache:
    def __init__(self, capacity: int) -> None: ...
    def add(self, guards: Guards, value: object) -> None: ...
    def find(self, *arguments: object) -> tuple[Any, list[Any]] | None: ...
    def __len__(self) -> int: ...

def may_overlap_itself(sizes: Sequence[int], strides: Sequence[int]) -> bool: ...
def weight_mode(shape: Sequence[int], conv: str, linear: str, /) -> str: ...
def weight_roles(name: str, shape: Sequence[int], mode: str, /) -> tuple[list[int], list[int]]: ...
def pad_sequences(
    samples: tuple[Any, ...],
    field: str,
    convert: Callable[[Any], Any],
    value: int,
    left: bool,
    multiple_of: int,
    max_length: int | None,
    /,
) -> tuple[npt.NDArray[np.int64], npt.NDArray[np.bool_]]: ...
def join_sequences(
    samples: tuple[Any, ...], convert: Callable[[Any], Any], separator: int | None, /
) -> npt.NDArray[np.int64]: ...
