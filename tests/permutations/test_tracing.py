"""opcheck, compile, export, vmap, and the modes that torch can be in."""

import copy

import pytest
import torch

from batchops import (
    apply_permutation,
    invert_permutation,
    permute_copy_,
    randperm_batched,
    shuffle,
    shuffle_,
    shuffle_weights_,
)

ops = torch.ops.batchops


def sample_arguments():
    key, perm = torch.tensor(5), randperm_batched(3, 4, seed=0)
    x, leaf = torch.randn(3, 4, 2), torch.randn(3, 4, 2, requires_grad=True)
    return [
        (ops.randperm_batched, (key, [2, 3], 7)),
        (ops.randperm_batched, (key, [2], 7, 3, torch.int32, torch.tensor([2, 7]), 4, True)),
        (ops.randperm_batched_, (torch.zeros(2, 5, dtype=torch.int64), key, 7)),
        (ops.shuffle, (leaf, key, [1, 2], [0])),
        (ops.shuffle, (leaf, key, [1], [0], 2, True)),
        (
            ops.shuffle,
            (torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last), key, [1], [], 2),
        ),
        (ops.shuffle, (leaf, key, [2, 0], [1], 4)),
        (
            ops.shuffle,
            (
                torch.randn(2, 3, 4, 5, 6).to(memory_format=torch.channels_last_3d),
                key,
                [3, 4],
                [],
                7,
            ),
        ),
        (ops.shuffle_, (x, key, [1], [0])),
        (ops.shuffle_weights_, ([x, x[0].clone()], key, ["a", "b"], "kernel", "unit")),
        (ops.shuffle_weights_, ([x], key, ["a"], "kernel", "unit", True, ["unit"], [7])),
        (ops.apply_permutation, (leaf, perm[:, :2], [1], [0])),
        (ops.apply_permutation, (leaf, perm, [1], [0], True, 6)),
        (ops.invert_permutation, (perm,)),
        (ops.permute_copy_, ([x], [torch.randn(3, 4, 2)], perm, [1], [0])),
    ]


@pytest.mark.parametrize(
    ("op", "arguments"), sample_arguments(), ids=lambda x: getattr(x, "__name__", "")
)
def test_opcheck(op, arguments):
    assert set(torch.library.opcheck(op.default, arguments).values()) == {"SUCCESS"}


def everything(x, seed):
    rows, n = x.shape
    kept, inverse = randperm_batched(
        rows, n, k=n // 2, sort=True, return_inverse=True, seed=seed, device=x.device
    )
    copied = permute_copy_(torch.empty_like(x), x, invert_permutation(inverse), 1)
    return (
        apply_permutation(x, kept, 1),
        shuffle(x, (0, 1), k=rows, seed=seed),
        shuffle_(copied, 1, per="all", seed=seed + 1),
        randperm_batched(rows, n, lengths=kept[:, 0], seed=seed, out=torch.empty_like(inverse)),
    )


@pytest.mark.parametrize("requires_grad", [False, True])
def test_compiled_with_dynamic_shapes_equals_eager(requires_grad):
    torch.compiler.reset()
    compiled = torch.compile(everything, fullgraph=True, dynamic=True, backend="aot_eager")
    for call, shape in enumerate([(3, 10), (5, 1500), (7, 22)]):
        x = torch.randn(shape, requires_grad=requires_grad)
        with torch.compiler.set_stance("fail_on_recompile" if call else "default"):
            torch.testing.assert_close(compiled(x, 4 + call), everything(x, 4 + call))


@pytest.mark.parametrize("transform", [torch.func.jacfwd, torch.func.jacrev])
def test_compiled_transforms_equal_eager(transform):
    perm, x = torch.tensor([1, 2, 3, 0]), torch.randn(4)

    def function(x):
        return shuffle_(apply_permutation(x.sin(), perm, 0) * x, 0, seed=1)

    torch.compiler.reset()
    compiled = torch.compile(transform(function), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x), torch.autograd.functional.jacobian(function, x))


def test_compiled_pairs_see_the_writes_before_them():
    square, perm = torch.randn(5, 5), torch.randperm(5)
    expected = square[perm][:, perm]
    both_ways = torch.compile(
        lambda w: permute_copy_([w, w], [w, w], perm, [0, 1]), fullgraph=True, backend="aot_eager"
    )
    both_ways(square)
    assert torch.equal(square, expected)


def test_an_exported_write_has_a_gradient_that_its_example_did_not_need():
    class Copying(torch.nn.Module):
        def forward(self, x):
            return permute_copy_(torch.empty_like(x), x, torch.tensor([1, 2, 3, 0]), 0) + x

    x = torch.randn(4, requires_grad=True)
    torch.export.export(Copying(), (x.detach(),)).module()(x).backward(torch.arange(4.0))
    assert x.grad.tolist() == [3, 1, 3, 5]


def test_two_draws_in_one_training_graph_differ():
    @torch.compile(fullgraph=True, dynamic=True)
    def two_views(x):
        rows, n = x.shape
        views = shuffle(x, 1, per=0, k=n // 2), shuffle(x, 1, per=0, k=n // 2)
        return *views, randperm_batched(rows, n), randperm_batched(rows, n)

    for shape in [(4, 30), (6, 50)]:
        x = torch.randn(shape, requires_grad=True)
        torch.manual_seed(1)
        first, second, perm, other = two_views(x)
        assert not torch.equal(first, second) and not torch.equal(perm, other)
        (first.sum() + 2 * second.sum()).backward()
        assert torch.equal(x.grad, torch.isin(x, first) + 2.0 * torch.isin(x, second))
        assert not torch.equal(two_views(x)[0], first)
        torch.manual_seed(1)
        assert torch.equal(two_views(x)[0], first)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_writes_reach_inputs_and_parameters(backend):
    def scramble(x, layer, perm):
        shuffle_(x[1:], 1, per=0, seed=1)
        shuffle_(layer.weight, 0, seed=2)
        permute_copy_([x, layer.bias], [x, layer.bias], perm, [1, 0])
        shuffle_weights_(layer, seed=3)

    def after(function):
        torch.manual_seed(0)
        x, layer = torch.randn(4, 9), torch.nn.Linear(5, 9)
        layer.tied_weight = layer.weight
        function(x, layer, torch.randperm(9))
        return x, layer.weight, layer.bias

    torch.compiler.reset()
    compiled = torch.compile(scramble, fullgraph=True, backend=backend)
    torch.testing.assert_close(after(compiled), after(scramble), rtol=0, atol=0)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_compiled_write_to_a_parameter_meets_autograd_as_an_eager_one(backend):
    def step(layer, x):
        shuffle_(layer.weight, 1, seed=1)
        permute_copy_(layer.weight, layer.weight, torch.arange(4).flip(0), 0)
        return layer(x).square().sum()

    ours, x = torch.nn.Linear(5, 4), torch.randn(3, 5, requires_grad=True)
    theirs, pending = copy.deepcopy(ours), ours(x).sum()
    got = torch.compile(step, fullgraph=True, backend=backend)(ours, x)
    torch.testing.assert_close(
        torch.autograd.grad(got, (x, ours.weight)),
        torch.autograd.grad(step(theirs, x), (x, theirs.weight)),
    )
    assert torch.equal(ours.weight, theirs.weight) and ours.weight.is_leaf
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        pending.backward()


@pytest.mark.parametrize("strict", [False, True])
def test_exported_program_draws_afresh_at_any_batch_size(strict):
    class Masking(torch.nn.Module):
        def forward(self, x):
            return shuffle(x, 1, per=0, k=3), shuffle_(x + 1, 1), randperm_batched(x.shape[0], 8)

    dynamic = {"x": {0: torch.export.Dim("batch")}}
    exported = torch.export.export(
        Masking(), (torch.randn(4, 8),), dynamic_shapes=dynamic, strict=strict
    )
    x = torch.randn(11, 8)
    for seed, program in enumerate([exported, exported.run_decompositions()]):
        torch.manual_seed(seed)
        expected = Masking()(x)
        torch.manual_seed(seed)
        torch.testing.assert_close(program.module()(x), expected)


DRAWS = {
    "randperm_batched": lambda x: x[randperm_batched((), 40)],
    "shuffle": lambda x: shuffle(x, 0),
    "shuffle_": lambda x: shuffle_(x.clone(), -1),
}


@pytest.mark.parametrize("name", DRAWS)
def test_vmap_randomness_modes(name):
    x = torch.arange(40.0).expand(50, 40)
    with pytest.raises(RuntimeError, match="randomness"):
        torch.vmap(DRAWS[name])(x)
    for mode, distinct in [("same", 1), ("different", 50)]:
        rows = torch.vmap(DRAWS[name], randomness=mode)(x)
        assert len(rows.unique(dim=0)) == distinct and torch.equal(rows.sort().values, x)


@pytest.mark.parametrize("n", [5, 1500])
def test_vmap_equals_a_loop(n):
    keys, x = torch.randint(2**62, (40,)), torch.randn(3, n, 40).movedim(2, 0)
    perms, lengths = randperm_batched((40, 3), n), torch.randint(n, (40, 3))
    for function, arguments in [
        (lambda key: ops.randperm_batched(key, [3], n, 4), [keys]),
        (lambda lengths: randperm_batched(3, n, lengths=lengths, seed=1), [lengths]),
        (lambda x, key: ops.shuffle(x, key, [-1], [0]), [x, keys]),
        (lambda key: ops.shuffle(x[0], key, [1], []), [keys]),
        (lambda x: shuffle(x, 1, per=0, k=2, seed=1), [x]),
        (lambda x: apply_permutation(x, perms[0], 1), [x]),
        (lambda perm: apply_permutation(x[0], perm, 1, inverse=True), [perms]),
        (lambda x, perm: permute_copy_(torch.zeros_like(x), x, perm, 1), [x, perms]),
        (invert_permutation, [perms]),
    ]:
        looped = torch.stack([function(*each) for each in zip(*arguments, strict=True)])
        assert torch.equal(torch.vmap(function)(*arguments), looped)


def test_per_sample_gradients_follow_each_samples_own_draw():
    def kept_sum(x):
        kept = shuffle(x, 0, k=3)
        return kept.sum(), kept

    x = torch.randn(20, 9)
    grads, kept = torch.vmap(torch.func.grad(kept_sum, has_aux=True), randomness="different")(x)
    assert torch.equal(grads, torch.isin(x, kept).float()) and len(grads.unique(dim=0)) > 1


def test_meta_tensors_give_shapes():
    results = everything(torch.empty(3, 10, device="meta"), 0)
    assert [(r.shape, r.dtype, r.device.type) for r in results] == [
        (r.shape, r.dtype, "meta") for r in everything(torch.zeros(3, 10), 0)
    ]
    assert shuffle_weights_({"weight": torch.empty(3, 3, device="meta")}) == ["weight"]


def test_default_device_places_new_indices_only():
    x = torch.randn(6)
    with torch.device("meta"):
        assert randperm_batched(2, 5).is_meta and randperm_batched(2, 5, seed=1).is_meta
        assert randperm_batched(2, 5, generator=torch.Generator()).is_meta
        assert randperm_batched(2, 5, device="cpu").is_cpu
        results = [shuffle(x, 0), apply_permutation(x, range(6), 0), shuffle(x.numpy(), 0)]
    assert all(torch.equal(result.sort().values, x.sort().values) for result in results)


def test_inference_mode_gives_the_same_results():
    x = torch.randn(3, 10)
    with torch.inference_mode():
        results = everything(x, 2)
    torch.testing.assert_close(results, everything(x, 2))
