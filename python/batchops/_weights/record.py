"""What shuffle_weights_ returns."""

import copyreg
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.serialization import add_safe_globals

from batchops._weights import record_format
from batchops._weights.jobs import Options
from batchops._weights.lookup import find_weights
from batchops._weights.run import shuffle_tensors_
from batchops._weights.selection import Choice
from batchops._weights.state import Model
from batchops._weights.ties import Weight, describe_weights


class Shuffle(NamedTuple):
    weights: list[Weight]
    skipped: list[str]
    seed: int | Tensor
    options: Options
    # From a compiled call: what the weights were described from.
    traced: tuple[dict[str, Tensor], dict[str, Choice]] | None = None


class WeightShuffle(list[str]):
    """The names that `shuffle_weights_` shuffled, and all that is needed to undo it.

    A tied weight is listed once, by the name that seeded it.
    """

    def __init__(self, shuffle: Shuffle) -> None:
        super().__init__([weight.name for weight in shuffle.weights])
        self._shuffle = shuffle

    @property
    def seed(self) -> int:
        """The seed that was passed or drawn. Reading one that a GPU drew waits for that GPU."""
        return int(self._shuffle.seed)

    @property
    def skipped(self) -> list[str]:
        """The names of the parameters of two or more dims that were left alone."""
        return list(self._settled().skipped)

    def restore(self, model_or_state_dict: Model) -> None:
        """Undo the shuffle in place, in the same model or in a wrapped, copied or reloaded one.

        If a tensor is missing, ambiguous or of another shape, nothing is written.
        """
        shuffle = self._settled()
        jobs = find_weights(model_or_state_dict, shuffle.weights, shuffle.skipped)
        shuffle_tensors_(jobs, shuffle.options.inverted(), None, shuffle.seed)

    def to_dict(self) -> dict[str, Any]:
        """The record as plain JSON data, which every later release reads."""
        shuffle = self._settled()
        return record_format.write(shuffle.weights, shuffle.skipped, self.seed, shuffle.options)

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "WeightShuffle":
        """The record that `to_dict` gave `data` for."""
        return cls(Shuffle(*record_format.read(data)))

    def _settled(self) -> Shuffle:
        shuffle = self._shuffle
        if shuffle.traced is not None and not is_dynamo_compiling():
            weights = describe_weights(*shuffle.traced)
            tied = {name for weight in weights for name in weight.layouts}
            skipped = [name for name in shuffle.skipped if name not in tied]
            self._shuffle = Shuffle(weights, skipped, shuffle.seed, shuffle.options)
        return self._shuffle

    # A pickle holds the public name and the stored format alone, so it too lasts, and loads under
    # `torch.load(weights_only=True)`.
    def __reduce__(self) -> tuple[Any, ...]:
        return copyreg.__newobj__, (WeightShuffle,), self.to_dict()  # type: ignore[attr-defined]

    def __setstate__(self, data: Mapping[str, Any]) -> None:
        WeightShuffle.__init__(self, Shuffle(*record_format.read(data)))


WeightShuffle.__module__ = "batchops"
add_safe_globals([WeightShuffle])
