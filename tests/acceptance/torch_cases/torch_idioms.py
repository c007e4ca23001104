"""Idioms from the corners of torch's Python, each of which must stay in the graph."""

import contextlib
import os
import warnings

from casekit import case

with contextlib.suppress(ImportError):
    import torch
    import torch.nn.functional as F
    from torch import nn

DEVICE = os.environ.get("ACCEPTANCE_DEVICE", "cpu")
TORCH = ("torch",)


def randn(*shape):
    return torch.randn(shape).to(DEVICE)


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)).to(DEVICE)


@case(whole=True, rtol=1e-4, needs=TORCH)
def other_optimisers_with_zero_grad(jit):
    def trained(optimiser_class):
        model = mlp()
        optimiser = optimiser_class(model.parameters(), foreach=False)

        @jit
        def update():
            optimiser.step()
            optimiser.zero_grad()

        for _ in range(3):
            model(randn(5, 4)).square().sum().backward()
            update()
        return [(p, p.grad) for p in model.parameters()]

    return trained(torch.optim.NAdam), trained(torch.optim.Adadelta)


@case(whole=True, needs=TORCH)
def layers_and_rows_in_reverse(jit):
    def f(x):
        for layer in reversed(layers):
            x = layer(x)
        return reversed(x)

    layers = nn.ModuleList(mlp())
    return jit(f)(randn(3, 4))


@case(whole=True, rtol=1e-4, needs=TORCH)
def attention_under_a_chosen_kernel(jit):
    from torch.nn.attention import SDPBackend, sdpa_kernel

    def f(q):
        with sdpa_kernel([SDPBackend.MATH]):
            return F.scaled_dot_product_attention(q, q, q, is_causal=True) * 2

    torch.manual_seed(0)
    return jit(f)(randn(1, 2, 5, 8)), torch.backends.cuda.flash_sdp_enabled()


@case(whole=True, needs=TORCH)
def utilities_of_modules(jit):
    def f(x, rows):
        doubled = {name: 2 * p for name, p in model.named_parameters()}
        bias = nn.init.constant_(torch.empty(4, device=DEVICE), 0.5)
        scale = nn.utils.parameters_to_vector(model.parameters()).norm()
        padded = nn.utils.rnn.pad_sequence(rows)
        return torch.func.functional_call(model, doubled, (x,)) * scale + bias, padded

    model = mlp()
    return jit(f)(randn(2, 4), [randn(3), randn(1)]), list(model.parameters())


@case(whole=True, needs=TORCH)
def old_constructors_and_switches(jit):
    def f(x, k):
        torch.manual_seed(3)
        if torch.onnx.is_in_onnx_export() or torch.distributed.is_initialized():
            return x
        length = torch.broadcast_shapes((5, 1), x.shape).numel()
        made = torch.Tensor([k, 2]) + torch.LongTensor([1, length]) + torch.rand(2)
        return torch.autograd.Variable(x) * made.to(DEVICE)

    torch.manual_seed(0)
    f = jit(f)
    return f(randn(2), 1.5), f(randn(2), 2.5)


@case(whole=True, needs=TORCH)
def view_after_making_it_contiguous(jit):
    def f(x):
        y = x.t() * 2
        if not y.is_contiguous():
            y = y.contiguous()
        return y.view(-1) + 1

    torch.manual_seed(0)
    return jit(f)(randn(3, 4))


@case(whole=True, needs=TORCH)
def function_with_defaults_under_an_untold_checkpoint(jit):
    from torch.utils.checkpoint import checkpoint

    class Reversal(torch.autograd.Function):
        @staticmethod
        def forward(x, rate=2.0):
            return x * rate

        @staticmethod
        def setup_context(context, inputs, output):
            context.rate = inputs[1]

        @staticmethod
        def backward(context, gradient):
            return -context.rate * gradient, None

    def f(x):
        return Reversal.apply(checkpoint(model, x)) + Reversal.apply(x.sin(), 3.0)

    model = mlp()
    x = randn(2, 4).requires_grad_()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        jit(f)(x).sum().backward()
    return x.grad, sum("use_reentrant" in str(each.message) for each in caught)


@case(whole=True, max_graphs=1, needs=TORCH)
def custom_op_whose_length_depends_on_values(jit):
    @torch.library.custom_op("acceptance::positives", mutates_args=())
    def positives(x: torch.Tensor) -> torch.Tensor:
        return x[x > 0]

    positives.register_fake(lambda x: x.new_empty(torch.library.get_ctx().new_dynamic_size()))
    torch.manual_seed(0)
    f = jit(lambda x: (positives(x) * 2 + 1).sqrt())
    return [f(randn(8) + shift) for shift in (0, 9, -9)]


@case(whole=True, needs=TORCH)
def mode_decorates_a_local_function(jit):
    def f(x):
        @torch.no_grad()
        def target(y):
            return y * 2

        return target(x) * x

    torch.manual_seed(0)
    x = randn(3).requires_grad_()
    jit(f)(x).sum().backward()
    return x.grad
