"""Idioms of everyday PyTorch code: stock layers, optimisers, wrappers and changing sizes."""

import contextlib
import copy
import functools
import math
import os
import pickle

import numpy as np
from casekit import case, outcome

with contextlib.suppress(ImportError):
    import torch
    import torch.nn.functional as F
    from torch import nn
    from torch.utils.checkpoint import checkpoint, checkpoint_sequential

DEVICE = os.environ.get("ACCEPTANCE_DEVICE", "cpu")
DEVICE_TYPE = DEVICE.partition(":")[0]
TORCH = ("torch",)


def seed():
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False


def randn(*shape):
    return torch.randn(shape).to(DEVICE)


def leaf(*shape):
    return randn(*shape).requires_grad_()


def mlp():
    return nn.Sequential(nn.Linear(6, 8), nn.GELU(), nn.LayerNorm(8), nn.Linear(8, 3)).to(DEVICE)


def gradients(module):
    return torch.cat([p.grad.flatten() for p in module.parameters() if p.grad is not None])


def trained_once(jit, module, *args, pick=lambda out: out, **kwargs):
    out = pick(jit(module.to(DEVICE))(*args, **kwargs))
    out.sin().sum().backward()
    return out, gradients(module)


@case(whole=True, rtol=2e-4, needs=TORCH)
def recurrent_layers(jit):
    seed()
    layers = nn.LSTM(4, 5, 2, batch_first=True), nn.GRU(4, 5, bidirectional=True), nn.RNN(4, 5)
    return [trained_once(jit, each, randn(2, 3, 4), pick=lambda out: out[0]) for each in layers]


@case(whole=True, rtol=2e-4, needs=TORCH)
def stock_transformer(jit):
    seed()
    model = nn.Transformer(8, 2, 1, 1, 16, dropout=0.0, batch_first=True)
    mask = model.generate_square_subsequent_mask(4, device=DEVICE)
    source, target = randn(2, 5, 8), randn(2, 4, 8)
    trained = trained_once(jit, model, source, target, tgt_mask=mask, tgt_is_causal=True)
    with torch.no_grad():
        return trained, jit(model.eval())(source, target, tgt_mask=mask)


@case(whole=True, rtol=2e-4, needs=TORCH)
def stock_layers_with_images(jit):
    seed()
    model = nn.Sequential(
        nn.ReflectionPad2d(1),
        nn.Conv2d(2, 4, 3, padding="same", padding_mode="circular"),
        nn.GroupNorm(2, 4),
        nn.PReLU(),
        nn.InstanceNorm2d(4, affine=True, track_running_stats=True),
        nn.Upsample(scale_factor=2),
        nn.ConvTranspose2d(4, 4, 2, stride=2),
        nn.BatchNorm2d(4, momentum=None),
        nn.PixelShuffle(2),
        nn.Hardswish(),
        nn.AdaptiveMaxPool2d(3),
        nn.Flatten(),
        nn.Unflatten(1, (3, 3)),
        nn.RMSNorm(3),
        nn.Softmax(-1),
    )
    return trained_once(jit, model, randn(2, 2, 4, 4)), dict(model.named_buffers())


@case(whole=True, needs=TORCH)
def containers_of_modules_and_parameters(jit):
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.heads = nn.ModuleDict({name: nn.Linear(6, 6) for name in "ab"})
            self.layers = nn.ModuleList(nn.Linear(6, 6) for _ in range(3))
            self.gains = nn.ParameterList(nn.Parameter(torch.randn(6)) for _ in range(3))
            self.named = nn.ParameterDict({"shift": nn.Parameter(torch.randn(6))})
            self.register_buffer("seen", torch.zeros(()))

        def forward(self, x):
            self.seen += 1
            self.seen = self.seen * 2
            for layer, gain in zip(self.layers[:2], self.gains):
                x = layer(x) * gain
            for name, head in self.heads.items():
                x = head(x) + len(name)
            x = x.to(next(self.parameters()).dtype) + self.named["shift"]
            return self.layers[-1](x) + sum(p.square().sum() for p in self.parameters())

    seed()
    model = Mixed()
    return [trained_once(jit, model, randn(2, 6)) for _ in range(2)], model.seen


@case(whole=True, needs=TORCH)
def reparametrised_weights(jit):
    seed()
    tools = nn.utils.parametrizations
    layers = tools.weight_norm(nn.Linear(6, 3)), tools.spectral_norm(nn.Linear(6, 3))
    return [trained_once(jit, layer, randn(2, 6)) for layer in layers]


@case(whole=True, needs=TORCH)
def loss_modules(jit):
    def f(x, target, classes):
        return [
            nn.MSELoss()(x, target),
            nn.L1Loss(reduction="sum")(x, target),
            nn.BCEWithLogitsLoss()(x, target.sigmoid()),
            nn.CrossEntropyLoss(label_smoothing=0.1)(x, classes),
            F.kl_div(x.log_softmax(1), target.softmax(1), reduction="batchmean"),
            F.one_hot(classes, 5).float(),
        ]

    seed()
    return jit(f)(leaf(4, 5), randn(4, 5), torch.tensor([0, 4, 1, 1], device=DEVICE))


@case(whole=True, needs=TORCH)
def copies_of_a_compiled_module(jit):
    seed()
    wrapped, x = jit(mlp()), randn(2, 6)
    twin = copy.deepcopy(wrapped)
    nn.init.zeros_(twin[0].weight)
    outer = jit(nn.Sequential(wrapped, nn.Tanh()))
    state = pickle.loads(pickle.dumps(wrapped.state_dict()))
    return wrapped(x), twin(x), outer(x), twin.double()(x.double()), len(wrapped), dict(state)


def optimised(jit, make):
    seed()
    model = mlp()
    optimizer = make(model.parameters())
    step = jit(optimizer.step)
    for _ in range(6):
        optimizer.zero_grad()
        model(randn(4, 6)).square().mean().backward()
        step()
        optimizer.param_groups[0]["lr"] *= 0.9
    return list(model.parameters()), optimizer.state_dict()["state"]


@case(whole=False, max_graphs=12, rtol=1e-4, needs=TORCH)
def optimiser_steps_compiled_directly(jit):
    optim = torch.optim
    return [
        optimised(jit, functools.partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True)),
        optimised(jit, functools.partial(optim.AdamW, lr=0.02, eps=1e-4)),
        optimised(jit, functools.partial(optim.RMSprop, lr=0.01, eps=1e-4, foreach=True)),
    ]


@case(whole=True, max_graphs=2, needs=TORCH)
def hand_written_update(jit):
    @torch.no_grad()
    def update(parameters, averages, rate):
        norm = torch.stack([p.grad.norm() for p in parameters]).norm()
        for p, average in zip(parameters, averages):
            average.lerp_(p.grad / norm, 0.1)
            p.data -= rate * average
            p.grad = None

    seed()
    model, update = mlp(), jit(update)
    averages = [torch.zeros_like(p) for p in model.parameters()]
    for step in range(3):
        model(randn(4, 6)).square().sum().backward()
        update(list(model.parameters()), averages, 0.1 / (step + 1))
    return list(model.parameters()), [p.grad for p in model.parameters()]


@case(whole=True, max_graphs=3, rtol=1e-4, needs=TORCH)
def decoding_with_a_growing_cache(jit):
    def step(x, cache):
        keys = torch.cat([cache, x], dim=1)
        weights = torch.einsum("bqd,bkd->bqk", x, keys) / math.sqrt(keys.size(-1))
        recent = keys[:, -3:].mean(1)
        best = weights.topk(2).indices if keys.shape[1] > 1 else None
        return weights.softmax(-1) @ keys + recent[:, None], keys, best

    seed()
    step, cache, outs = jit(step), randn(2, 3, 4), []
    for _ in range(8):
        out, cache, best = step(randn(2, 1, 4), cache)
        outs.append((out, best))
    return outs


@case(whole=True, max_graphs=2, rtol=1e-4, needs=TORCH)
def images_of_changing_size(jit):
    def f(x):
        features = pool(convolve(x).relu())
        batch, channels, height, width = features.shape
        tokens = features.flatten(2).transpose(1, 2)
        ramp = torch.linspace(0, 1, height * width, device=x.device)
        return (tokens * ramp[:, None] + torch.ones(batch, 1, channels, device=x.device)).mean(1)

    seed()
    convolve, pool, f = nn.Conv2d(3, 4, 3, stride=2).to(DEVICE), nn.MaxPool2d(2), jit(f)
    return [f(randn(n, 3, h, w)) for n, h, w in ((2, 9, 12), (4, 13, 10), (5, 6, 17), (6, 20, 8))]


@case(whole=True, max_graphs=1, rtol=1e-4, needs=TORCH)
def long_recurrence_collects_its_states(jit):
    def unroll(sequence, weight):
        hidden, states = sequence[0].tanh() @ weight, []
        for item in sequence:
            hidden = torch.tanh(hidden @ weight + item) * 0.9
            states.append(hidden)
        return torch.stack(states, dim=1)

    seed()
    sequence, weight = randn(150, 2, 4), (randn(4, 4) / 4).requires_grad_()
    out = jit(unroll)(sequence, weight)
    out.sum().backward()
    return out, weight.grad


@case(whole=True, needs=TORCH)
def functions_of_other_styles(jit):
    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(x, scale):
            return x.view_as(x), x.argmax()

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.scale = inputs[1]
            ctx.mark_non_differentiable(output[1])

        @staticmethod
        def backward(ctx, grad, _):
            return -ctx.scale * grad, None

    class DoubleInPlace(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.mark_dirty(x)
            return x.mul_(2)

        @staticmethod
        def backward(ctx, grad):
            return grad * 3

    def f(x):
        same, best = Reverse.apply(x, 0.5)
        return DoubleInPlace.apply(same.sin()).cos() * 2, best

    seed()
    x = leaf(5)
    out, best = jit(f)(x)
    out.sum().backward()
    return out, best, x.grad


@case(whole=True, needs=TORCH)
def checkpoints_of_other_styles(jit):
    def f(x):
        x = checkpoint(lambda x, gain: F.dropout(x.sin() * gain, 0.5), x, 2.0, use_reentrant=True)
        return checkpoint_sequential(model, 2, x, use_reentrant=False)

    seed()
    model, x = mlp(), leaf(4, 6)
    out = jit(f)(x)
    out.sin().sum().backward()
    return out, x.grad, gradients(model)


@case(whole=True, needs=TORCH)
def gradients_of_returned_intermediates(jit):
    def f(x):
        hidden = (x * 2 + 1).tanh()
        shifted = x + 1
        return hidden, (hidden * hidden + x).sum(), shifted.sin().sum(), shifted.cos().sum()

    seed()
    x = leaf(7)
    hidden, loss, first, second = jit(f)(x)
    first.backward()
    second.backward()
    return torch.autograd.grad(loss, hidden), x.grad


@case(whole=True, needs=TORCH)
def modes_as_decorators_and_after_errors(jit):
    @torch.inference_mode()
    def frozen(x):
        return x.sin() + 1

    @torch.autocast(DEVICE_TYPE, dtype=torch.bfloat16)
    def mixed(x):
        return (x @ x.T).relu() * 2

    def failing(x, index):
        with torch.no_grad():
            return (x * 2)[index] + 1

    seed()
    x = torch.randn(3, 4, requires_grad=True)
    error = outcome(jit(failing), x, torch.tensor([5]))
    out = jit(frozen)(x)
    return out, out.is_inference(), jit(mixed)(leaf(3, 4)), error, torch.is_grad_enabled()


@case(whole=True, exact=True, needs=TORCH)
def random_streams_are_eagers(jit):
    def f(x, generator):
        noise = torch.randn_like(x), torch.rand(3, device=x.device, generator=generator)
        return (
            noise,
            torch.multinomial(x.abs(), 2),
            torch.empty_like(x).uniform_(),
            x.bernoulli(0.3),
        )

    seed()
    f, generator = jit(f), torch.Generator(DEVICE).manual_seed(3)
    return [f(randn(2, 5), generator) for _ in range(2)], torch.rand(2)


@case(whole=True, needs=TORCH)
def questions_about_tensors(jit):
    def f(x, y):
        assert isinstance(x, torch.Tensor) and torch.is_tensor(y) and x.device.type == DEVICE_TYPE
        torch._check(x.dim() == 2)
        tiny = torch.finfo(x.dtype).tiny
        shape = x.shape[:-1] + (2, -1)
        fresh = x.new_tensor([1.0, 2.0]), torch.as_tensor(3, device=x.device), x.new_ones(x.size())
        facts = x.shape == y.shape, x.stride(), x.grad_fn is None, x.grad is None, str(x.dtype)
        return x.view(shape) + tiny, shape, fresh, facts, f"{x.shape}", x is y, x.equal(y)

    seed()
    return jit(f)(randn(3, 4), randn(3, 4))


@case(whole=True, needs=TORCH)
def writes_that_torch_refuses(jit):
    with torch.inference_mode():
        frozen = torch.ones(3, device=DEVICE)
    overlapping = jit(lambda x: x[1:].add_(x[:-1]).mul_(2))
    return outcome(overlapping, randn(5)), outcome(jit(lambda x: x.mul_(2).add_(1)), frozen)


@case(whole=True, needs=TORCH)
def mixture_of_experts(jit):
    def f(x):
        weights, chosen = gate(x).softmax(-1).topk(2)
        out = torch.zeros_like(x)
        for number, expert in enumerate(experts):
            rows, ranks = torch.where(chosen == number)
            if rows.numel():
                out.index_add_(0, rows, F.silu(expert(x[rows])) * weights[rows, ranks, None])
        return out

    seed()
    gate, *experts = (nn.Linear(6, width).to(DEVICE) for width in (3, 6, 6, 6))
    outs = [jit(f)(randn(rows, 6)) for rows in (5, 1)]
    torch.cat(outs).sum().backward()
    return outs, gate.weight.grad


@case(whole=True, needs=TORCH)
def numpy_integers_as_sizes(jit):
    def f(x, count):
        padded = torch.cat([x, torch.zeros(count, device=x.device)])
        return padded[:count] * len(padded), padded.shape

    seed()
    f = jit(f)
    return [f(randn(4), np.int64(count)) for count in (3, 5)]


@case(whole=True, rtol=1e-4, needs=TORCH)
def flex_attention_with_masks_alone(jit):
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    seed()
    attend, outs = jit(flex_attention), []
    query, key, value = randn(2, 8, 4, 16).transpose(1, 2), randn(2, 2, 8, 16), randn(2, 2, 8, 16)
    for allowed in (lambda b, h, q, k: q >= k, lambda b, h, q, k: q > k + h):
        mask = create_block_mask(allowed, None, 4, 8, 8, device=DEVICE)
        outs.append(attend(query, key, value, block_mask=mask, scale=0.3, enable_gqa=True))
    return outs, [out.stride() for out in outs]


@case(whole=True, needs=TORCH)
def sampling_from_distributions(jit):
    def act(logits, mean):
        choice = torch.distributions.Categorical(logits=logits)
        spread = torch.distributions.Normal(mean, 2.0)
        picked, drawn = choice.sample(), spread.rsample()
        return picked, choice.log_prob(picked) + choice.entropy(), spread.log_prob(drawn)

    seed()
    return jit(act)(leaf(3, 4), leaf(3))


@case(whole=True, rtol=2e-4, needs=TORCH)
def the_long_tail(jit):
    def f(x):
        square = x @ x.T + torch.eye(4, device=x.device)
        spectrum = torch.fft.rfft(x)
        return (
            torch.linalg.solve(square, x),
            torch.linalg.cholesky(square),
            torch.linalg.eigh(square).eigenvalues,
            spectrum.abs() + spectrum.real,
            torch.special.expit(x),
            torch.ops.aten.add.Tensor(x, x),
            torch.meshgrid(x[0], x[1], indexing="ij"),
            x.unfold(1, 2, 2).repeat_interleave(2, 0),
            torch._foreach_mul([x, square], 2.0),
        )

    seed()
    return jit(f)(randn(4, 6))


@case(whole=False, rtol=1e-4, needs=TORCH)
def transforms_and_distributions(jit):
    def f(x):
        slope = torch.func.vmap(torch.func.grad(lambda row: row.sin().sum()))(x * 2)
        return torch.distributions.Normal(slope, 2.0).log_prob(x) + 1

    seed()
    inner = jit(lambda x: (x.sin() * x + 1).sum())
    x = randn(3, 4)
    return jit(f)(x), inner(x), torch.func.grad(inner)(x), torch.func.vmap(inner)(x)


@case(whole=False, needs=TORCH)
def subclasses_that_override_functions(jit):
    class Logged(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            names.append(func.__name__)
            return super().__torch_function__(func, types, args, kwargs or {})

    seed()
    names, f = [], jit(lambda x, y: (y.sin() + 1, torch.cos(x) * y + 2))
    plain, out = f(randn(3).as_subclass(Logged), randn(3))
    seen = list(names)
    return plain, type(out).__name__, out.as_subclass(torch.Tensor), seen, f(randn(3), randn(3))


@case(whole=False, needs=TORCH)
def gradient_penalty_inside_the_function(jit):
    def f(x):
        x = x.detach().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return (slope.norm(dim=1) - 1).square().mean()

    seed()
    model = mlp()
    penalty = jit(f)(randn(4, 6))
    penalty.backward()
    return penalty, gradients(model)


@case(whole=False, needs=TORCH)
def lazy_modules_and_sparse_tensors(jit):
    seed()
    lazy, x = jit(nn.Sequential(nn.LazyLinear(3, device=DEVICE), nn.Tanh())), randn(2, 6)
    product = jit(lambda a, b: (a @ b).relu() + 1)
    return lazy(x), lazy(x), product(x, x.T), product(x.relu().to_sparse(), x.T)
