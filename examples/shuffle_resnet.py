"""Shuffles the weights of a pretrained ResNet-18 and restores them, with batchops and with torch.

Each conv kernel is shuffled by itself, and every other weight as a whole. Needs the `examples`
extra, and downloads timm/resnet18.a1_in1k (47 MB). It works on the checkpoint, so it needs neither
timm nor torchvision; `shuffle_weights_` takes the result of `timm.create_model` just as well.
"""

import argparse
import timeit

import torch
from huggingface_hub import hf_hub_download
from matplotlib import cbook, image
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional

import batchops

Weights = dict[str, Tensor]


def groups(weight: Tensor) -> Tensor:
    """A view with one row for each permutation."""
    kernel = weight.shape[2:].numel()
    return weight.view(-1, kernel if kernel > 1 else weight.numel())


def shuffle_by_torch(weights: Weights, orders: Weights | None = None) -> Weights:
    """Returns the orders, which undoing it needs."""
    if orders is None:
        chosen = {name: weight for name, weight in weights.items() if weight.ndim > 1}
        orders = {name: draw_orders(*groups(weight).shape) for name, weight in chosen.items()}
    for name, order in orders.items():
        rows = groups(weights[name])
        rows.copy_(rows.gather(1, order))
    return orders


def draw_orders(count: int, length: int) -> Tensor:
    return torch.rand(count, length).argsort() if count > 1 else torch.randperm(length)[None]


def restore_by_torch(weights: Weights, orders: Weights) -> None:
    for name, order in orders.items():
        rows = groups(weights[name])
        rows.scatter_(1, order, rows.clone())


def orders_of_seed(weights: Weights, seed: int) -> Weights:
    """Shuffles positions in place of weights, to see what batchops draws for each name."""
    positions = {name: torch.arange(w.numel()).view_as(w) for name, w in weights.items()}
    rows = {n: groups(positions[n]) for n in batchops.shuffle_weights_(positions, seed=seed)}
    return {name: each % each.shape[1] for name, each in rows.items()}


def resnet18(weights: Weights, x: Tensor) -> Tensor:
    def layer(x: Tensor, conv: str, norm: str, stride: int = 1) -> Tensor:
        kernels = weights[f"{conv}.weight"]
        x = functional.conv2d(x, kernels, stride=stride, padding=kernels.shape[-1] // 2)
        parts = ("running_mean", "running_var", "weight", "bias")
        return functional.batch_norm(x, *(weights[f"{norm}.{part}"] for part in parts))

    x = functional.max_pool2d(layer(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for block in (f"layer{stage}.{number}" for stage in "1234" for number in "01"):
        halves = f"{block}.downsample.0.weight" in weights
        skip = layer(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if halves else x
        x = layer(x, f"{block}.conv1", f"{block}.bn1", 2 if halves else 1).relu()
        x = (layer(x, f"{block}.conv2", f"{block}.bn2") + skip).relu()
    return functional.linear(x.mean((2, 3)), weights["fc.weight"], weights["fc.bias"])


def load_photo() -> Tensor:
    pixels = torch.tensor(image.imread(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)))
    x = (pixels / 255 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
    return functional.interpolate(x.permute(2, 0, 1)[None], 224, mode="bilinear", antialias=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    seed = parser.parse_args().seed

    original = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    ours, stock = ({name: w.clone() for name, w in original.items()} for _ in range(2))
    photo = load_photo()

    def classify(state: str) -> None:
        confidence, label = resnet18(ours, photo).softmax(1).max(1)
        print(f"{state:<12}ImageNet class {label.item():>3}, probability {confidence.item():.4f}")

    classify("pretrained")
    record = batchops.shuffle_weights_(ours, seed=seed)
    classify("shuffled")
    shuffle_by_torch(stock, orders_of_seed(original, seed))
    torch.testing.assert_close(ours, stock, rtol=0, atol=0)
    record.restore(ours)
    classify("restored")
    torch.testing.assert_close(ours, original, rtol=0, atol=0)
    print(f"All {len(record)} shuffled tensors agree with torch's, and were restored exactly.")

    def there_and_back() -> None:
        batchops.shuffle_weights_(ours, seed=seed).restore(ours)

    stock_ms, our_ms = (
        1e3 * min(timeit.repeat(way, number=1, repeat=3))
        for way in (lambda: restore_by_torch(stock, shuffle_by_torch(stock)), there_and_back)
    )
    megabytes = sum(original[name].numel() for name in record) * 8 / 1e6
    print(f"torch    {stock_ms:>8.1f} ms to shuffle and restore, with {megabytes:.0f} MB of orders")
    print(f"batchops {our_ms:>8.1f} ms, with one seed: {stock_ms / our_ms:.1f}x as fast")


if __name__ == "__main__":
    main()
