"""What is fused, and that torch cannot tell."""

import copy
import os
import pickle

import pytest
import torch
import torch.nn.functional as F
from compare import Comparison
from torch import nn
from torch.utils.checkpoint import checkpoint, noop_context_fn

import framefuse

DEVICE = os.environ.get("ACCEPTANCE_DEVICE", "cpu")


def randn(*shape, **options):
    return torch.randn(shape, device=DEVICE, **options)


def compiled(function, **arguments):
    return framefuse.compile(function, fullgraph=True, **arguments)


def chain(x, y):
    return (x * y + 1).tanh() * 2


def test_large_tensors_are_fused_and_tiny_ones_left_to_torch():
    def f(x, y):
        return x * y + 1

    x = torch.randn(3)
    Comparison().check(f(x, x), compiled(f)(x, x))
    assert (framefuse.stats().kernels, framefuse.stats().library_calls) == (0, 2)
    x = torch.randn(1024, 1024)
    Comparison().check(f(x, x), compiled(f, dynamic=False)(x, x))
    assert (framefuse.stats().kernels, framefuse.stats().library_calls) == (1, 2)


def test_equal_layers_share_one_kernel(always_fuse):
    layers = [part for _ in range(6) for part in (nn.Linear(32, 32), nn.GELU(), nn.LayerNorm(32))]
    model, x = nn.Sequential(*layers).to(DEVICE), randn(64, 32)
    with torch.no_grad():
        Comparison().check(model(x), compiled(model)(x))
    assert (framefuse.stats().kernels, framefuse.stats().library_calls) == (1, 6)


def test_a_fused_write_counts_as_a_change(always_fuse):
    weight, x = randn(4, requires_grad=True), randn(4)
    loss = (weight * x).sum()
    compiled(lambda x: x.mul_(2).add_(1))(x)
    assert framefuse.stats().kernels == 1
    with pytest.raises(RuntimeError, match="inplace operation"):
        loss.backward()


def test_tensors_can_still_be_resized(always_fuse):
    x = randn(4)
    for tensor in (compiled(chain)(x, x), x):
        assert tensor.resize_(100).shape == (100,)
    assert framefuse.stats().kernels == 1


def test_an_index_out_of_range_raises_at_the_users_line(always_fuse):
    def look_up(table, index):
        return F.embedding(index, table) * 2

    table, f = torch.randn(4, 3), compiled(look_up)
    Comparison().check(table[1:3] * 2, f(table, torch.tensor([1, 2])))
    assert framefuse.stats().kernels
    for bad in (-1, 4):
        with pytest.raises(IndexError) as raised:
            f(table, torch.tensor([0, bad]))
        assert "look_up" in [entry.name for entry in raised.traceback]


def test_an_input_that_is_overwritten_later_is_not_saved(always_fuse):
    def step(x, state):
        new = (x + state).tanh()
        state.copy_(new.detach())
        return new

    x, gradients = randn(5, requires_grad=True), []
    for function in (step, compiled(step)):
        gradients += torch.autograd.grad(function(x, torch.ones_like(x)).sum(), x)
    Comparison().check(*gradients)


def test_higher_and_batched_derivatives_of_a_fused_group(always_fuse):
    x, y = (randn(3, dtype=torch.float64, requires_grad=True) for _ in range(2))
    f = compiled(chain)
    assert "Fused" in f(x, y).grad_fn.name()
    assert torch.autograd.gradcheck(f, (x, y), check_batched_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: f(x, x.sin()), (x,))


def test_a_buffer_may_be_given_new_data_before_the_backward_pass(always_fuse):
    def f(x, centre):
        return ((x - centre) ** 2).sum()

    x, gradients = randn(5, requires_grad=True), []
    for function in (f, compiled(f)):
        centre = torch.ones_like(x)
        loss = function(x, centre)
        centre.data = torch.zeros_like(x)
        gradients += torch.autograd.grad(loss, x)
    Comparison().check(*gradients)


def test_a_tensor_from_inference_mode_is_not_saved(always_fuse):
    def f(x, bias):
        return (x + bias).tanh().sum()

    with torch.inference_mode():
        bias = randn(5)
    x = randn(5, requires_grad=True)
    Comparison().check(*(torch.autograd.grad(each(x, bias), x) for each in (f, compiled(f))))


def test_a_parameter_may_be_frozen_before_the_backward_pass(always_fuse):
    x, y = randn(5, requires_grad=True), randn(5, requires_grad=True)
    losses = [each(x, y).sum() for each in (chain, compiled(chain))]
    y.requires_grad_(False)
    Comparison().check(*(torch.autograd.grad(loss, x, create_graph=True) for loss in losses))


def test_a_fused_group_takes_a_gradient_of_symbolic_zeros(always_fuse):
    x = randn(5, requires_grad=True)
    compiled(chain)(x, x).sgn().sum().backward()
    assert not x.grad.any()


def test_a_contiguous_tensor_stays_itself():
    def f(x):
        return x.contiguous() is x, x.T.contiguous() is x, x[:] is x

    assert compiled(f)(randn(2, 3)) == (True, False, False)


def test_a_tensor_that_is_passed_through_keeps_its_attributes():
    def f(x, y):
        chosen = x if x.sum() > 0 else y
        return [getattr(each, "tag", None) for each in (chosen, x.contiguous(), x * 2, x[:])]

    x, y = randn(3).abs(), randn(3)
    x.tag = 4
    assert framefuse.compile(f)(x, y) == [4, 4, None, None]
    assert compiled(lambda x: hasattr((x * 2).contiguous(), "tag"))(x) is False


def test_a_checkpoint_saves_only_its_inputs():
    def block(x):
        return (x.sin() @ weight).cos() @ weight

    def saved_by(function):
        saved = set()
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.add(t) or t, lambda t: t):
            out = function(x)
        return sum(each.numel() for each in saved - {x, weight}), torch.autograd.grad(
            out.sum(), (x, weight)
        )

    x, weight = randn(3, 4, requires_grad=True), randn(4, 4, requires_grad=True)
    kept, want = saved_by(compiled(block))
    left, got = saved_by(compiled(lambda x: checkpoint(block, x, use_reentrant=False)))
    Comparison().check(want, got)
    assert kept > 0 == left


class Tracking(nn.Linear):
    def forward(self, x):
        out = super().forward(x).tanh()
        self.bias.data.mul_(0.5)
        return out


class Penalised(nn.Linear):
    def forward(self, x):
        out = super().forward(x).tanh()
        self.penalty = out.square().mean()
        return out


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    "make", [lambda: nn.BatchNorm1d(4), lambda: Tracking(4, 4), lambda: Penalised(4, 4)]
)
def test_a_checkpoint_has_eagers_effects(make, reentrant, always_fuse):
    def train(wrap):
        torch.manual_seed(0)
        layer, x = make().to(DEVICE), randn(6, 4, requires_grad=True)
        out = wrap(lambda x: checkpoint(layer, x, use_reentrant=reentrant))(x)
        (out.sin().sum() + getattr(layer, "penalty", 0)).backward()
        return x.grad, [*layer.state_dict().values()]

    Comparison(rtol=1e-4).check(train(lambda f: f), train(framefuse.compile))


def test_a_checkpoint_checks_only_its_arguments_for_changes():
    def f(x):
        return checkpoint(lambda x: x.sin() + shift, x, use_reentrant=False).sum()

    x, shift = randn(4, requires_grad=True), randn(4)
    first, second = compiled(f)(x), compiled(f)(x)
    shift.add_(1)
    Comparison().check(x.detach().cos(), torch.autograd.grad(first, x)[0])
    x.detach().add_(1)
    with pytest.raises(RuntimeError, match="inplace operation"):
        second.backward()


@pytest.mark.parametrize("compiled_pass", ["forward", "backward"])
def test_a_checkpoint_that_torch_runs_saves_the_same_twice(compiled_pass, always_fuse):
    def block(x):
        return chain(x @ weight, x) @ weight

    def forward(x):
        return checkpoint(block, x, use_reentrant=False, context_fn=noop_context_fn).sum()

    def backward(loss):
        return torch.autograd.grad(loss * 2, weight)

    x, weight = randn(3, 4, requires_grad=True), randn(4, 4, requires_grad=True)
    if compiled_pass == "forward":
        got = backward(framefuse.compile(forward)(x))
    else:
        got = framefuse.compile(backward)(forward(x))
    Comparison().check(backward(forward(x)), got)


@pytest.mark.parametrize("lengths", [(2, 4000), (4000, 2)])
def test_a_checkpointed_call_is_repeated_by_the_same_graph(lengths):
    def block(x):
        return chain(x @ weight, x) @ weight

    def gradient(function):
        total = sum(checkpoint(function, x, use_reentrant=False).mean() for x in batches)
        return torch.autograd.grad(total, weight)

    weight, batches = (randn(64, 64) / 8).requires_grad_(), [randn(n, 64) for n in lengths]
    Comparison(rtol=1e-3).check(gradient(block), gradient(compiled(block)))


@pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")
def test_a_checkpoint_wrapper_is_traced(always_fuse):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model = checkpoint_wrapper(nn.Sequential(nn.Linear(4, 4), nn.GELU(), nn.Tanh())).to(DEVICE)
    x = randn(3, 4, requires_grad=True)
    Comparison().check(*(torch.autograd.grad(f(x).sum(), x) for f in (model, compiled(model))))
    assert framefuse.stats().kernels


def test_a_slice_of_a_compiled_sequential_is_a_module():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh()).to(DEVICE), randn(3, 4)
    part = compiled(model)[:1]
    for each in (part, compiled(part), copy.deepcopy(part), pickle.loads(pickle.dumps(part))):
        Comparison().check(model[0](x), each(x))


def test_a_shallow_copy_of_a_compiled_module_has_its_own_attributes():
    model, x = compiled(nn.Linear(4, 4).to(DEVICE)), randn(3, 4)
    twin = copy.copy(model).eval()
    assert model.training and twin.weight is model.weight and type(twin) is type(model)
    Comparison().check(model(x), twin(x))


def test_layers_share_a_mask_until_it_changes():
    def f(x, mask):
        for layer in range(3):
            x = F.scaled_dot_product_attention(x, x, x, attn_mask=mask.expand(2, 1, 8, 8))
            x = F.scaled_dot_product_attention(x, x, x, attn_mask=mask)
            mask[0, 0, :, layer] = False
        return x, x.stride()

    x, mask = randn(2, 2, 8, 16), torch.ones(1, 1, 8, 8, dtype=torch.bool, device=DEVICE).triu()
    Comparison(rtol=1e-4).check(f(x, mask.clone()), compiled(f)(x, mask))


def test_an_optimiser_step_is_fused(always_fuse):
    def train(wrap):
        torch.manual_seed(0)
        parameters = [nn.Parameter(randn(4, 4)) for _ in range(3)]
        optimiser = torch.optim.AdamW(parameters, foreach=False)
        step = wrap(optimiser.step)
        for _ in range(3):
            for parameter in parameters:
                parameter.grad = randn(4, 4)
            step()
        return parameters

    Comparison().check(train(lambda step: step), train(compiled))
    assert 0 < framefuse.stats().kernels < 12
