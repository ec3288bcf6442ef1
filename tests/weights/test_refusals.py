"""What cannot be shuffled is refused by name, and nothing is written."""

import copy
import shelve
import types
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.testing._internal.two_tensor import TwoTensor
from weight_models import equal_states, make_net

from batchops import shuffle_weights_
from batchops._permutations import in_place

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm.*")


@pytest.mark.parametrize(
    ("extra", "options", "message"),
    [
        ({"z.weight": torch.ones(1, 3).expand(3, 3)}, {}, "z.weight cannot be written"),
        ({"z.weight": torch.eye(3).to_sparse()}, {}, "z.weight must be a dense"),
        ({"z.weight": torch.eye(3, device="meta")}, {}, "z.weight is on meta"),
        ({"z.weight": 2 * torch.eye(3, requires_grad=True)}, {}, "z.weight is computed"),
        ({"z.weight": nn.UninitializedParameter()}, {}, "z.weight is not initialised"),
        ({"model": {"z.weight": torch.eye(3)}}, {}, "'model' holds a nested state dict"),
        ({}, {"linear": "columns", "select": lambda _, t: t.ndim}, "bias .* no columns"),
        ({"model": nn.Linear(2, 2)}, {}, "'model' holds a nested state dict or module"),
        ({}, {"linear": "kernel"}, "linear must be"),
        ({}, {"select": {"4.*": "all"}}, r"the mode of select\[.4...\] must be"),
        ({}, {"select": {"*": "kernel"}}, "2.weight .* no kernels"),
        ({}, {"select": ["0.*", "weight"]}, "select has 'weight', which matches no name"),
        ({"model": {"z": torch.eye(3)}}, {"select": "*"}, "'model' holds a nested"),
        ({"z.weight": TwoTensor(torch.eye(3), torch.eye(3))}, {}, "z.weight is a TwoTensor"),
        ({}, {"select": ["4.bias"], "inverse": True, "seed": 1}, "4.bias.* would stay shuffled"),
        ({}, {"conv": "all"}, "conv must be"),
    ],
)
def test_nothing_is_written_unless_everything_can_be(extra, options, message):
    state = make_net().state_dict()
    before = copy.deepcopy(state)
    with pytest.raises(ValueError, match=message):
        shuffle_weights_(state | extra, **options)
    assert equal_states(state, before)


def test_a_state_dict_of_copies_is_refused():
    net = nn.Linear(3, 3)
    net.register_state_dict_post_hook(
        lambda _, state, *__: state.update(weight=net.weight.data + 0)
    )
    with pytest.raises(ValueError, match="holds a copy of weight"):
        shuffle_weights_(net)


@pytest.mark.parametrize("select", [3, [3], {"*": 3}, {"*": ""}])
def test_a_select_of_another_kind(select):
    with pytest.raises(TypeError, match="select"):
        shuffle_weights_(make_net(), select=select)


class Symmetric(nn.Module):
    def forward(self, weight):
        return weight.triu() + weight.triu(1).T


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight_mean, self.weight_spread = (nn.Parameter(torch.randn(6, 6)) for _ in "ab")

    @property
    def weight(self):
        return self.weight_mean + self.weight_spread * torch.randn(6, 6)


def with_buffers(weight, **buffers):
    """The stored form of a quantized layer. A "/" stands for a dot within the layer."""
    layer = nn.Module()
    if weight is not None:
        layer.weight = nn.Parameter(weight, requires_grad=False)
    for name, tensor in buffers.items():
        layer._buffers[name.replace("/", ".")] = tensor
    return layer


def small(*shape, dtype=torch.int8):
    return torch.randint(100, shape).to(dtype)


LAYERS = {
    "pruned.*prune.remove": lambda: prune.l1_unstructured(nn.Linear(6, 6), "weight", 0.5),
    "is pruned": lambda: prune.l1_unstructured(nn.LSTM(6, 6), "weight_hh_l0", 0.5),
    "remove_weight_norm": lambda: nn.utils.weight_norm(nn.Conv1d(6, 6, 3)),
    "under weight norm": lambda: nn.utils.weight_norm(nn.Linear(6, 6), dim=None),
    "remove_spectral_norm": lambda: nn.utils.spectral_norm(nn.Linear(6, 6)),
    "remove_parametrizations": lambda: parametrizations.weight_norm(nn.Linear(6, 6)),
    "is parametrized": lambda: parametrizations.orthogonal(nn.Linear(6, 6)),
    "parametrized, so": lambda: parametrize.register_parametrization(
        nn.Linear(6, 6), "weight", Symmetric()
    ),
    "is masked": lambda: with_buffers(torch.randn(6, 6), weight_mask=torch.eye(6)),
    "packed.*absmax": lambda: with_buffers(
        small(18, 1, dtype=torch.uint8), **{"weight/absmax": torch.rand(1)}
    ),
    "packed.*SCB": lambda: with_buffers(small(6, 6), SCB=torch.rand(6)),
    "packed.*qweight": lambda: with_buffers(None, qweight=small(2, 6, dtype=torch.int32)),
    "packed.*weight_scale_inv": lambda: with_buffers(
        small(6, 6, dtype=torch.float8_e4m3fn), weight_scale_inv=torch.rand(2, 2)
    ),
}


@pytest.mark.parametrize("message", LAYERS)
@pytest.mark.parametrize("as_dict", [False, True])
def test_computed_and_packed_weights(message, as_dict):
    net = nn.Sequential(nn.Linear(6, 6), LAYERS[message]())
    model = dict(net.state_dict()) if as_dict else net
    before = {name: value.double() for name, value in net.state_dict().items()}
    is_as_before = lambda: all(v.double().equal(before[n]) for n, v in net.state_dict().items())
    with pytest.raises(ValueError, match=f"layer '1'.*{message}.*select="):
        shuffle_weights_(model, seed=1)
    assert is_as_before()
    # What the default used to do can still be done, and undone.
    shuffle_weights_(model, seed=1, select="*weight*")
    assert not is_as_before()
    shuffle_weights_(model, seed=1, inverse=True)
    assert is_as_before()


def test_a_weight_that_a_property_computes():
    with pytest.raises(ValueError, match="layer '0' is made from weight_mean and others"):
        shuffle_weights_(nn.Sequential(Noisy()))


def test_layers_that_only_look_computed():
    gated = {f"weight_{part}": torch.randn(4, 4) for part in "qkvg"}
    assert shuffle_weights_(gated) == list(gated)
    scaled = {"weight": torch.randn(4, 4), "weight_scale": torch.ones(4)}
    assert shuffle_weights_(scaled) == ["weight"]
    assert shuffle_weights_(prune.l1_unstructured(nn.Linear(4, 4), "bias", 0.5)) == ["weight"]
    assert len(shuffle_weights_(nn.LSTM(4, 4, 2))) == 4


@pytest.mark.parametrize("layer", [nn.Linear, nn.LSTM])
@pytest.mark.parametrize("dtype", [torch.qint8, torch.float16])
def test_layers_that_torch_has_quantized(layer, dtype):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            net = torch.ao.quantization.quantize_dynamic(nn.Sequential(layer(4, 4)), dtype=dtype)
        except (AttributeError, RuntimeError):
            pytest.skip("this torch cannot quantize")
    for options in ({}, {"select": "*"}, {"inverse": True, "seed": 1}):
        with pytest.raises(ValueError, match="holds quantized weights"):
            shuffle_weights_(net, **options)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_a_frozen_script():
    scripted = torch.jit.script(nn.Sequential(nn.Linear(4, 4)).eval())
    assert shuffle_weights_(scripted) == ["0.weight"]
    with pytest.raises(ValueError, match="is frozen"):
        shuffle_weights_(torch.jit.freeze(scripted))


def test_a_matrix_that_is_computed_from_a_vector():
    class Flat(nn.Module):
        forward = staticmethod(lambda vector: vector.view(4, 4))
        right_inverse = staticmethod(torch.flatten)

    net = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4))
    parametrize.register_parametrization(net[1], "weight", nn.Softplus())
    assert shuffle_weights_(net) == ["0.weight"]
    parametrize.register_parametrization(net[0], "weight", Flat())
    with pytest.raises(ValueError, match="layer '0' is parametrized"):
        shuffle_weights_(net)


def test_parameters_without_their_buffers():
    pruned = prune.l1_unstructured(nn.Linear(4, 4), "weight", 0.5)
    with pytest.raises(ValueError, match="is pruned or normalised"):
        shuffle_weights_(dict(pruned.named_parameters()))

    class Params4bit(nn.Parameter):
        quant_state = "nf4"

    with pytest.raises(ValueError, match="layer 'fc' is packed"):
        shuffle_weights_({"fc.weight": Params4bit(small(8, 1), requires_grad=False)})


@pytest.mark.parametrize("options", [{}, {"select": "*"}, {"inverse": True, "seed": 1}])
def test_offloaded_weights(options):
    accelerate = pytest.importorskip("accelerate")
    offloaded = accelerate.cpu_offload(nn.Sequential(nn.Linear(4, 4)), torch.device("cpu"))
    partitioned = nn.Sequential(nn.Linear(4, 4))  # as DeepSpeed's ZeRO stage 3 leaves it
    partitioned[0].weight.data, partitioned[0].weight.ds_shape = torch.empty(0), (4, 4)
    empty = nn.Sequential(nn.Linear(4, 4, device="meta"))
    for model in (
        offloaded,
        offloaded.state_dict(),
        dict(offloaded.named_parameters()),
        partitioned,
        empty,
    ):
        with pytest.raises(ValueError, match=r"0\.weight is .* offloaded or not loaded"):
            shuffle_weights_(model, **options)


def test_mappings_that_hand_out_copies(tmp_path):
    arrays = {"fc.weight": np.arange(12.0).reshape(3, 4)}
    np.savez(tmp_path / "net.npz", **arrays)
    record = shuffle_weights_(types.MappingProxyType(arrays))
    assert record == ["fc.weight"]
    with np.load(tmp_path / "net.npz") as npz, shelve.open(str(tmp_path / "shelf")) as shelf:
        shelf.update(arrays)
        for mapping in (npz, shelf):
            for call in (shuffle_weights_, record.restore):
                with pytest.raises(ValueError, match=r"a new copy of fc\.weight.*into a dict"):
                    call(mapping)


def test_a_weight_of_another_library():
    with pytest.raises(TypeError, match=r"fc\.weight is written in place"):
        shuffle_weights_({"fc.weight": types.SimpleNamespace(ndim=2, shape=(3, 3))})


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_an_interrupt_during_the_shuffle_leaves_the_weights_as_they_were(error, mode, monkeypatch):
    shuffle, interrupts = in_place.shuffle_weights_, [error()]

    def shuffle_then_interrupt(*arguments):
        shuffle(*arguments)
        if interrupts:
            raise interrupts.pop()

    monkeypatch.setattr(in_place, "shuffle_weights_", shuffle_then_interrupt)
    with mode():
        net = make_net()
        before = copy.deepcopy(net.state_dict())
        with pytest.raises(error):
            shuffle_weights_(net)
    assert equal_states(net.state_dict(), before)
