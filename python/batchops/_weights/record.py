"""What shuffle_weights_ returns."""

import copyreg
from collections.abc import Iterable, Mapping
from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.serialization import add_safe_globals

from batchops._weights import record_format
from batchops._weights.lookup import find_weights
from batchops._weights.record_format import Shuffle
from batchops._weights.run import shuffle_tensors_
from batchops._weights.state import Model
from batchops._weights.ties import describe_weights, find_overlaps


class WeightShuffle(list[str]):
    """The names that `shuffle_weights_` shuffled, and all that is needed to undo it.

    A tied weight is listed once, by the name that seeded it.
    """

    def __init__(self, names: Iterable[str] = (), shuffle: Shuffle | None = None) -> None:
        # Helpers such as dataclasses.asdict rebuild a list from its items alone.
        super().__init__(names)
        self._shuffle = shuffle

    @property
    def seed(self) -> int:
        """The seed that was passed or drawn. Reading one that a GPU drew waits for that GPU."""
        return int(self._settled().seed)

    @property
    def skipped(self) -> list[str]:
        """The names of the parameters of two or more dims that were left alone."""
        return list(self._settled().skipped)

    def restore(self, model_or_state_dict: Model) -> None:
        """Undo the shuffle in place, in the same model or in a wrapped, copied or reloaded one.

        If a tensor is missing, ambiguous or of another shape, nothing is written.
        """
        shuffle = self._settled()
        jobs = find_weights(model_or_state_dict, shuffle.weights, shuffle.skipped, shuffle.overlaps)
        shuffle_tensors_(jobs, shuffle.options.inverted(), None, shuffle.seed)

    def to_dict(self) -> dict[str, Any]:
        """The record as plain JSON data, which every later release reads."""
        return record_format.write(self._settled())

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "WeightShuffle":
        """The record that `to_dict` gave `data` for."""
        shuffle = record_format.read(data)
        return cls([weight.name for weight in shuffle.weights], shuffle)

    def _settled(self) -> Shuffle:
        shuffle = self._shuffle
        if shuffle is None:
            raise ValueError(
                "this WeightShuffle was rebuilt from its names alone, so is only a list"
            )
        if shuffle.traced is not None and not is_dynamo_compiling():
            tensors, chosen = shuffle.traced
            weights = describe_weights(tensors, chosen)
            tied = {name for weight in weights for name in weight.layouts}
            skipped = [name for name in shuffle.skipped if name not in tied]
            overlaps = find_overlaps(tensors, weights)
            self._shuffle = shuffle = Shuffle(
                weights, skipped, overlaps, shuffle.seed, shuffle.options
            )
        return shuffle

    # A pickle holds the public name and the stored format alone, so it too lasts, and loads under
    # `torch.load(weights_only=True)`.
    def __reduce__(self) -> tuple[Any, ...]:
        if self._shuffle is None:
            return WeightShuffle, (list(self),)
        return copyreg.__newobj__, (WeightShuffle,), self.to_dict()  # type: ignore[attr-defined]

    def __setstate__(self, data: Mapping[str, Any]) -> None:
        record = WeightShuffle.from_dict(data)
        self[:], self._shuffle = record, record._shuffle


WeightShuffle.__module__ = "batchops"
add_safe_globals([WeightShuffle])
