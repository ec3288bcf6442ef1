"""The two founding workloads, as users write them in stock torch."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

VGG19_CHANNELS = (3, 64, 64, 128, 128, *[256] * 4, *[512] * 8)


def conv_stack(channels: Sequence[int] = VGG19_CHANNELS, side: int = 3) -> nn.Sequential:
    return nn.Sequential(*(nn.Conv2d(*pair, side) for pair in pairwise(channels)))


@torch.no_grad()
def shuffle_kernels_in_loops(
    convs: nn.Module, report: Callable[[float], None] = lambda _: None
) -> None:
    """One `torch.randperm` for each kernel. `report` is told the share done after each layer."""
    weights = [weight for weight in convs.parameters() if weight.ndim == 4]
    done, total = 0, sum(weight.numel() for weight in weights)
    for weight in weights:
        outputs, inputs, height, width = weight.shape
        perms = torch.stack(
            [
                torch.stack([torch.randperm(height * width) for _ in range(inputs)])
                for _ in range(outputs)
            ]
        )
        weight.copy_(weight.flatten(2).gather(2, perms).view_as(weight))
        done += weight.numel()
        report(done / total)


class TanhNet(nn.Module):
    def __init__(self, outputs: int = 400) -> None:
        super().__init__()
        self.fc1 = nn.Linear(1, 20)
        self.fc2 = nn.Linear(20, 20)
        self.out = nn.Linear(20, outputs)

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.out(torch.tanh(self.fc2(torch.tanh(self.fc1(x)))))
        return result


def jacobian_by_autograd(net: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """One backward pass for each output of each sample, less the zeros between samples."""
    across_samples: Tensor = torch.autograd.functional.jacobian(net, x)
    return across_samples.diagonal(dim1=0, dim2=2).permute(2, 0, 1)
