"""Each expansion against torch: its values, and its gradient at kinks and extremes too."""

import math
import os

import pytest
import torch
import torch.nn.functional as F
from compare import Comparison

import framefuse

DEVICE = os.environ.get("ACCEPTANCE_DEVICE", "cpu")
AWKWARD = [0.0, 1.0, -1.0, 6.0, 100.0, -100.0]


def arithmetic(x, y):
    positive = x.abs() + 0.5
    return [
        torch.add(x, y, alpha=3) - torch.sub(1.5, y) * -x,
        x / positive + 2 / positive + positive.reciprocal(),
        torch.addcmul(x, x, y, value=0.5) + torch.addcdiv(y, x, positive, value=2),
        torch.lerp(x, y, 0.25) + torch.lerp(x, y, 0.75),
        x**2 + x.pow(3) / 50 + positive**0.5 + positive**-2 + positive.rsqrt() + y.square(),
        positive.log() + positive.log1p() + positive.log2() + (-positive).exp() + y.expm1().tanh(),
        x.sin() * y.cos() + x.atan() + y.erf(),
    ]


def choices(x, y):
    return [
        torch.where(x > y, x, 2.0) + x.where(y >= 0, y) + x.masked_fill((x == 0) | ~(y < 1), 3),
        x.clamp(-1, 1) + y.clamp(min=0) + x.clamp_max(6),
        torch.maximum(x, y) + 2 * torch.min(x, y),
        x.tril() + y.triu(1) + torch.ones_like(x) * (x != y).float(),
    ]


def activations(x, y):
    return [
        x.relu() + F.leaky_relu(y, 0.2) + F.relu6(x) + F.hardtanh(y),
        x.sigmoid() + F.silu(y),
        F.gelu(x) + F.gelu(y, approximate="tanh"),
        F.softplus(x, 2) + F.elu(y, 0.5) + F.mish(x),
    ]


def normalisations(x, y):
    width = x.shape[-1:]
    return [
        (x * 0.1).softmax(-1) + F.log_softmax(y, dim=0),
        F.layer_norm(x, width, y[0], y[1]),
        F.rms_norm(x, width, y[0], eps=1e-6),
        x - x.mean(1, keepdim=True) + y.var(0) / 100 + y.var(correction=0) / 100 + y.sum() / 100,
        x + F.mse_loss(x, y) / 100,
    ]


def views(x, y):
    total, (rows, columns) = x + y, x.shape
    left, right = total.chunk(2, dim=1)
    return [
        torch.cat([-right, left], dim=-1),
        total.view(rows, 2, -1).transpose(1, 2).reshape(rows, columns),
        total.T.contiguous().permute(1, 0) + total[1].unsqueeze(0).expand(rows, -1),
        total[None, :, 1:2].squeeze(0) * total.narrow(0, 1, 1).flatten(),
    ]


def without_gradients(x, y):
    positions = torch.arange(x.shape[0], device=x.device)
    return [
        x.floor() * y.round()
        + x.amax(1, keepdim=True)
        + y.min()
        + x.std(0)
        + (x > 0).any(0)
        + (y > 0).all(),
        (x.abs() + 1) ** (y / 100) + x.clamp(y - 1, y + 1) + x[:1].repeat(x.shape[0], 1),
        F.batch_norm(x, y[0], y[1].abs() + 1, y[2], y[0]) + x.isfinite() + positions[:, None] * 2,
    ]


VIEWS_OF_OPERANDS = {normalisations: 3, without_gradients: 5}  # which torch makes


def operands(rows, dtype):
    x, y = torch.randn(2, rows, len(AWKWARD), generator=torch.Generator().manual_seed(rows))
    x[0], y[0, :3] = torch.tensor(AWKWARD), torch.tensor(AWKWARD[:3])
    return x.to(DEVICE, dtype), y.to(DEVICE, dtype)


def observe(function, rows, dtype, with_gradients):
    given = [each.requires_grad_(with_gradients) for each in operands(rows, dtype)]
    result = function(*given)
    if not with_gradients:
        return list(result)
    weights = torch.arange(result.numel(), device=DEVICE).cos().view(result.shape).to(dtype)
    return [*result, *torch.autograd.grad(result, given, weights)]


@pytest.mark.parametrize(
    "rules", [arithmetic, choices, activations, normalisations, views, without_gradients]
)
def test_rules_match_torch(rules, always_fuse):
    def stacked(x, y):
        return torch.stack(rules(x, y))

    compiled, with_gradients = (
        framefuse.compile(stacked, fullgraph=True),
        "grad" not in rules.__name__,
    )
    want, got = (observe(each, 5, torch.float64, with_gradients) for each in (stacked, compiled))
    Comparison().check(want, got)
    assert framefuse.stats().kernels and framefuse.stats().library_calls == VIEWS_OF_OPERANDS.get(
        rules, 0
    )


@pytest.mark.parametrize("rules", [normalisations, views])
def test_one_graph_serves_every_number_of_rows(rules, always_fuse):
    def stacked(x, y):
        return torch.stack(rules(x, y))

    compiled = framefuse.compile(stacked, fullgraph=True, dynamic=True)
    for rows in (5, 9):
        want, got = (observe(each, rows, torch.float32, True) for each in (stacked, compiled))
        Comparison().check(want, got)
    assert framefuse.stats().graphs == 1 and framefuse.stats().kernels


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_is_rounded_after_each_call(dtype, always_fuse):
    def f(x, y):
        return (x * y + x) * y - (x.float() / 3).to(dtype)

    compiled = framefuse.compile(f, fullgraph=True)
    want, got = (observe(each, 5, dtype, True) for each in (f, compiled))
    Comparison(exact=True).check(want[:5], got[:5])
    Comparison().check(want, got)
    assert framefuse.stats().kernels and not framefuse.stats().library_calls


@pytest.mark.skipif(DEVICE != "cpu", reason="the check would make the host wait")
@pytest.mark.parametrize(
    "f",
    [
        lambda x, low: x.masked_fill(x > 0, low) * 2,
        lambda x, low: torch.full_like(x, low) + x,
        lambda x, low: x.clamp(min=low) * 2,
        lambda x, low: F.hardtanh(x.float(), -2.0, low) * 2,
    ],
)
def test_a_number_that_torch_refuses_raises(f, always_fuse):
    x, compiled = torch.randn(5).half().requires_grad_(), framefuse.compile(f, fullgraph=True)
    want, got = f(x, -1.0), compiled(x, -1.0)
    Comparison().check(*((y, torch.autograd.grad(y.sum(), x)) for y in (want, got)))
    assert framefuse.stats().kernels
    with pytest.raises((RuntimeError, ValueError), match=r"overflow|greater than"):
        compiled(x, -1e9)


def test_nan_and_infinity_pass_through_without_a_warning(always_fuse, recwarn):
    def f(x):
        return torch.stack([x.relu(), x.clamp(-1, 1), (x / 0).log(), x.softmax(0), F.gelu(x.exp())])

    x = torch.tensor([math.nan, -math.inf, -1.0, 0.0, 2.0], device=DEVICE)
    Comparison().check(f(x), framefuse.compile(f, fullgraph=True)(x))
    assert framefuse.stats().kernels and not recwarn.list
