"""A Metal kernel that fails to compile, or is wrong, must never touch a user's data."""

import copy
import warnings
from unittest import mock

import pytest
import torch

import batchops
from batchops._metal import dispatch, launch
from emulator import emulate

pytestmark = pytest.mark.emulated_metal


@pytest.fixture(autouse=True)
def _untried():
    with mock.patch.object(dispatch, "_passed", {}):
        yield


def does_not_compile(source):
    return source + "this is not Metal"


def draws_other_bits(source):
    return source.replace("0xD2511F53u", "0xD2511F55u")


def work():
    buffer = torch.arange(200.0).view(10, 20)
    return (
        batchops.randperm_batched(3, 50, seed=1),
        batchops.shuffle_(buffer[1:9, ::2], 1, per=0, seed=2),
        buffer,
    )


@pytest.mark.parametrize(
    ("edit", "cause"), [(does_not_compile, "error"), (draws_other_bits, "disagreed with the CPU")]
)
def test_a_bad_kernel_warns_once_and_the_result_is_the_same(edit, cause):
    expected = work()
    with emulate("metal", edit=edit) as launches:
        with pytest.warns(UserWarning, match=f"(?s)on the CPU: .*{cause}") as caught:
            torch.testing.assert_close(work(), expected)
        assert len(caught) == 2  # one for each op
        launches.clear()
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            torch.testing.assert_close(work(), expected)
        assert launches == []


@pytest.mark.filterwarnings("ignore:batchops will run")
def test_the_safe_path_keeps_aliasing_versions_and_errors():
    net, perm = torch.nn.Linear(6, 6), torch.randperm(6)
    expected = copy.deepcopy(net)

    def scramble(layer):
        batchops.permute_copy_([layer.weight] * 2, [layer.weight] * 2, perm, [0, 1])
        batchops.shuffle_weights_(layer, seed=3)

    scramble(expected)
    loss = net(torch.ones(6, requires_grad=True)).sum()
    with emulate("metal", edit=does_not_compile):
        scramble(net)
        with pytest.raises(ValueError, match="repeats 0"):
            batchops.permute_copy_(net.weight, net.weight, perm * 0, 0)
    assert torch.equal(net.weight, expected.weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_the_trials_reach_every_kernel_and_leave_the_generator_alone():
    state = torch.get_rng_state()
    with emulate("metal") as launches:
        for name, trial in dispatch.TRIALS.items():
            getattr(torch.ops.batchops, name)(*next(trial()))
        shaders = {path.stem: path.read_text() for path in launch.SHADERS.iterdir()}
        kernels = {
            name for text in shaders.values() for name in vars(torch.mps.compile_shader(text))
        }
    assert set(launches) == kernels and all(dispatch._passed.values())
    assert torch.equal(torch.get_rng_state(), state)
