"""A model made of plain tensors."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "sin": torch.sin,
    "cos": torch.cos,
    "softplus": functional.softplus,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "relu": torch.relu,
    "leaky_relu": functional.leaky_relu,
    "elu": functional.elu,
    "selu": torch.selu,
}


class MLP:
    """Linear layers with an activation after each but the last. The tensors are not copied.

    `weights[i]` is [out, in], as in nn.Linear. `biases`, or any one of them, may be None.
    `activation` is a name such as "tanh", or any elementwise callable.
    """

    def __init__(
        self,
        weights: Sequence[Tensor],
        biases: Sequence[Tensor | None] | None,
        activation: str | Callable[[Tensor], Tensor],
    ) -> None:
        self.weights = list(weights)
        self.biases = [None] * len(self.weights) if biases is None else list(biases)
        if not self.weights or len(self.biases) != len(self.weights):
            raise ValueError(
                "weights and biases must have one entry for each layer, and at least one; got"
                f" {len(self.weights)} and {len(self.biases)}"
            )
        for index in range(len(self.weights)):
            self._check_layer(index)
        if not callable(activation) and activation not in _ACTIVATIONS:
            raise ValueError(
                f"activation must be a callable or one of {list(_ACTIVATIONS)}, got {activation!r}"
            )
        self.activation = activation if callable(activation) else _ACTIVATIONS[activation]

    def _check_layer(self, index: int) -> None:
        weight, bias = self.weights[index], self.biases[index]
        if not isinstance(weight, Tensor) or not (bias is None or isinstance(bias, Tensor)):
            raise TypeError(f"weights[{index}] and biases[{index}] must be tensors")
        if weight.ndim != 2 or (index and weight.shape[1] != self.weights[index - 1].shape[0]):
            features = self.weights[index - 1].shape[0] if index else "in"
            raise ValueError(
                f"weights[{index}] must have shape [out, {features}], got {list(weight.shape)}"
            )
        if bias is not None and bias.shape != weight.shape[:1]:
            raise ValueError(
                f"biases[{index}] must have shape [{weight.shape[0]}], got {list(bias.shape)}"
            )

    def __call__(self, *inputs: Tensor) -> Tensor:
        x = inputs[0] if len(inputs) == 1 else torch.cat(inputs, -1)
        for index, weight in enumerate(self.weights):
            x = functional.linear(self.activation(x) if index else x, weight, self.biases[index])
        return x

    def named_parameters(self) -> Iterator[tuple[str, Tensor]]:
        for index, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            yield f"weights.{index}", weight
            if bias is not None:
                yield f"biases.{index}", bias
