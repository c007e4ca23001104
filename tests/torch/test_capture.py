"""Stretches replayed as CUDA graphs, and that the user cannot tell. A CPU acts them out."""

import collections
import concurrent.futures
import contextlib
import copy
import gc
import os
import threading

import pytest
import torch
import torch.nn.functional as F
from compare import Comparison
from simulated_capture import SimulatedRecorder
from torch import nn
from torch.utils.checkpoint import checkpoint

import framefuse
from framefuse.backends.torch import launch
from framefuse.backends.torch.capture import program, recorder, recording

DEVICE = os.environ.get("ACCEPTANCE_DEVICE", "cpu")
CALLS = 7
needs_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")


@pytest.fixture(autouse=True)
def counts(monkeypatch):
    """How often recordings were made and replayed."""
    simulated, found = SimulatedRecorder(), collections.Counter()
    if DEVICE == "cpu":
        monkeypatch.setitem(program.RECORDERS, "cpu", lambda place: simulated)
    for name in ("_capture", "forward", "backward"):
        method = getattr(recording.Recording, name)

        def counted(*args, name=name, method=method):
            result = method(*args)
            found[name.strip("_")] += 1
            return result

        monkeypatch.setattr(recording.Recording, name, counted)
    return found


def randn(*shape, **options):
    return torch.randn(shape, device=DEVICE, **options)


def network(*middle):
    layers = [part for _ in range(3) for part in (nn.Linear(8, 8), nn.Tanh())]
    return nn.Sequential(*layers, *middle, *copy.deepcopy(layers)).to(DEVICE)


def layers(x, weight):
    for _ in range(4):
        x = (x @ weight).tanh()
    return x


def gradients(model):
    return [p.grad if p.grad is None else p.grad.clone() for p in model.parameters()]


def same_as_eager(script, rtol=1e-4, **arguments):
    """`script(wrap)` is a generator. All that it yields is compared only once it has ended."""
    results = []
    for wrap in (lambda f: f, lambda f: framefuse.compile(f, **arguments)):
        torch.manual_seed(0)
        results.append([*script(wrap), randn(2)])
    torch.testing.assert_close(results[1], results[0], rtol=rtol, atol=rtol / 10)
    return results


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_results_are_never_overwritten(mode, counts):
    def script(wrap):
        model, inputs = wrap(network(nn.Dropout())), [randn(4, 8) for _ in range(CALLS)]
        with mode():
            yield from map(model, inputs)

    want, got = same_as_eager(script)
    Comparison(rtol=1e-4).check(want, got)
    assert counts["forward"] >= 3 and got[-2].is_inference() == want[-2].is_inference()


def test_the_option_turns_it_off(counts):
    model = framefuse.compile(network(), mode="reduce-overhead", options={"cuda_graphs": False})
    for _ in range(CALLS):
        model(randn(4, 8))
    assert not counts


def test_training_with_dropout_statistics_and_accumulation(counts, always_fuse):
    def script(wrap):
        middle = nn.BatchNorm1d(8), nn.ReLU(inplace=True), nn.Dropout(), nn.GELU(), nn.LayerNorm(8)
        plain = network(*middle).double()
        model, optimiser = wrap(plain), torch.optim.SGD(plain.parameters(), lr=0.1)
        for step in range(CALLS + 2):
            x = randn(16, 8, dtype=torch.float64, requires_grad=True)
            (loss := model(x).square().sum()).backward()
            yield loss, x.grad, plain[0].weight.grad, copy.deepcopy(plain.state_dict())
            if step % 2:
                optimiser.step()
                optimiser.zero_grad()

    same_as_eager(script, rtol=1e-7)
    assert counts["backward"] >= 4 and framefuse.stats().kernels


def test_a_convolutional_network_trains_and_evaluates(counts):
    def block():
        return nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(True), nn.MaxPool2d(2)

    def script(wrap):
        plain = nn.Sequential(*block(), nn.Dropout2d(), *block()).to(DEVICE, torch.float64)
        model, optimiser = wrap(plain), torch.optim.SGD(plain.parameters(), lr=0.1)
        for _ in range(CALLS):
            model.train()(x := randn(3, 4, 8, 8, dtype=torch.float64)).square().mean().backward()
            optimiser.step()
            optimiser.zero_grad()
            with torch.no_grad():
                yield model.eval()(x), copy.deepcopy(plain.state_dict())

    same_as_eager(script, rtol=1e-7)
    assert counts["forward"] > counts["backward"] >= 3


def test_ever_new_shapes_are_seldom_recorded(counts):
    def script(wrap):
        model = wrap(network().requires_grad_(False))
        yield from (model(randn(rows, 8)) for rows in range(2, 20) for _ in range(4))

    same_as_eager(script)
    assert 3 <= counts["capture"] <= 8


def test_forward_passes_wait_for_their_backward_passes(counts):
    def script(wrap):
        model = wrap(network())
        for _ in range(4):
            losses = [model(randn(4, 8)).sum() for _ in range(6)]
            losses[0].backward(retain_graph=True)
            model(randn(4, 8))
            for loss in losses:
                loss.backward()
            yield gradients(model)
        with pytest.raises(RuntimeError, match="second time"):
            losses[0].backward()

    same_as_eager(script)
    assert counts["backward"] > 8 and 1 < counts["capture"] <= 8


def test_second_derivatives_after_a_replay(counts):
    def script(wrap):
        model = wrap(network(nn.Dropout(), nn.BatchNorm1d(8)))
        x = randn(16, 8, requires_grad=True)
        for _ in range(CALLS):
            model(x).sum().backward()
        for _ in range(2):
            out = model(x)
            yield randn(2)
            (slope,) = torch.autograd.grad(out.square().sum(), x, create_graph=True)
            slope.square().sum().backward()
            yield gradients(model), copy.deepcopy(model.state_dict())

    same_as_eager(script, rtol=2e-3)
    assert 3 < counts["forward"] < CALLS


def test_each_result_keeps_its_place_on_the_tape(counts):
    def f(x, a, b, c):
        trunk = layers(x, a)
        return trunk, layers(trunk, b), layers(trunk.sin(), c)

    def script(wrap):
        weights, function = [randn(8, 8, requires_grad=True) for _ in range(3)], wrap(f)
        for step in range(CALLS + 2):
            trunk, *heads = function(randn(4, 8), *weights)
            trunk.retain_grad()
            heads[step % 2].sum().backward()
            yield trunk.grad, [weight.grad for weight in weights]
            for weight in weights:
                weight.grad = None

    same_as_eager(script, rtol=2e-3)
    assert counts["backward"] >= 6


def test_an_output_that_gets_no_gradient(counts):
    def f(x, a, b):
        early = layers(x, a)
        late = layers(early, b)
        return early.clone(), late.detach()

    def g(x, a, b):
        early = layers(x, a)
        late = layers(early, b).detach()
        return early * late.sum().item()

    for function in (f, g):

        def script(wrap, function=function):
            a, b = (randn(8, 8, requires_grad=True) for _ in range(2))
            compiled, x = wrap(function), randn(4, 8)
            for _ in range(CALLS):
                compiled(x, a, b)[0].sum().backward()
            yield a.grad, b.grad

        counts.clear()
        same_as_eager(script, rtol=2e-3)
        assert counts["backward"]


def test_hooks_see_each_gradient_once(counts):
    def script(wrap):
        plain, seen = network(), []
        plain[0].weight.register_hook(lambda gradient: seen.append(gradient) or gradient * 2)
        plain[5].register_forward_hook(lambda module, args, out: seen.append(out.detach()))
        model = wrap(plain)
        for _ in range(CALLS):
            model(randn(4, 8)).sum().backward()
        yield seen, gradients(plain)

    same_as_eager(script)
    assert counts["backward"]


def test_parameters_are_replaced_moved_and_changed(counts):
    def script(wrap):
        model, x = wrap(network()), randn(4, 8)
        changes = [
            lambda layer: layer.weight.data.mul_(0.5),
            lambda layer: setattr(layer, "weight", nn.Parameter(randn(8, 8))),
            lambda layer: setattr(layer.weight, "data", randn(8, 8)),
            lambda layer: layer.weight.requires_grad_(False),
        ]
        for change in changes:
            for _ in range(5):
                model(x).sum().backward()
            out = model(x)
            if change is changes[2]:
                model[2].weight.data = model[2].weight.data.clone()
            out.sum().backward()
            change(model[2])
            yield model(x), gradients(model)
        for _ in range(4):
            out = model(x)
        with torch.no_grad():
            model[4].weight.add_(1)
        with pytest.raises(RuntimeError, match="inplace operation"):
            out.sum().backward()

    same_as_eager(script)
    assert counts["capture"] >= 3


def test_inputs_are_written_in_place(counts):
    def step(x, weight, cache, position):
        cache.index_copy_(0, position, layers(x, weight))
        position += 1
        return cache[2:], cache.sum(0)

    def script(wrap):
        function, weight, position = wrap(step), randn(8, 8), torch.zeros(1, device=DEVICE).long()
        cache = torch.zeros(CALLS, 8, device=DEVICE)
        for _ in range(CALLS):
            version = cache._version
            view, total = function(randn(1, 16)[:, ::2], weight, cache, position)
            yield total, cache._version > version, view._base is cache
        yield cache, position

    same_as_eager(script)
    assert counts["forward"] >= 3


def test_shapes_and_numbers_that_change(counts):
    def f(x, weight, scale):
        return layers(x * scale, weight).expand(2, -1, -1).sum(0).cumsum(0)

    def script(wrap):
        function, weight = wrap(f), randn(8, 8)
        for _ in range(CALLS):
            for rows, scale in ((4, 2.0), (5, 2.0), (5, 0.5)):
                yield function(randn(rows, 8), weight, scale)

    same_as_eager(script)
    assert counts["forward"] > counts["capture"] >= 3


def test_calls_that_wait_or_have_effects_cut_the_stretch(counts):
    ran = []

    @torch.library.custom_op("capture_test::noted", mutates_args=())
    def noted(x: torch.Tensor) -> torch.Tensor:
        ran.append(1)
        return x + 1

    noted.register_fake(torch.empty_like)

    def f(x, weight, log):
        x = layers(x, weight)
        x = layers(x + x[x > 0].sum() + torch.tensor([1.0] * 8, device=DEVICE), weight)
        log.append(x[:, [0, 2]])
        x = layers(noted(x) * x.max().item(), weight)
        return layers(torch.linalg.solve(torch.eye(4, device=DEVICE), x), weight)

    def script(wrap):
        function, weight, log = wrap(f), randn(8, 8) / 3, []
        ran.clear()
        yield [function(randn(4, 8), weight, log) for _ in range(CALLS + 3)], log, len(ran)

    same_as_eager(script, rtol=2e-3)
    assert counts["capture"] >= 3


def test_autocast_inside_and_outside(counts):
    def f(model, x):
        x = model(x)
        with torch.autocast(DEVICE, enabled=False):
            x = x.float() @ model[0].weight
        with torch.no_grad():
            scale = x.abs().mean()
        return model(x / scale)

    def script(wrap):
        model, function = network(), wrap(f)
        for _ in range(CALLS):
            with torch.autocast(DEVICE, torch.bfloat16):
                out = function(model, randn(4, 8))
                yield out, torch.is_autocast_enabled(DEVICE), torch.is_grad_enabled()
            out.sum().backward()
            yield gradients(model)
            with torch.no_grad():
                model[0].weight.neg_()
            model.zero_grad()

    same_as_eager(script, rtol=0.1)
    assert counts["capture"] <= 2 and counts["backward"] >= 3


def test_hooks_on_saved_tensors_still_see_them(counts):
    def script(wrap):
        model = wrap(network(nn.Dropout()))
        for step in range(2 * CALLS):
            x, saved = randn(4, 8, requires_grad=True), []
            hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(1) or t, abs)  # noqa: B023
            if step < CALLS:
                checkpoint(model, x, use_reentrant=bool(step % 2)).sum().backward()
            with hooks if step % 2 else contextlib.nullcontext():
                model(x).sum().backward()
            yield x.grad, len(saved)

    same_as_eager(script)
    assert counts["backward"]


def test_errors_are_raised_under_the_users_handlers(counts):
    def f(x, weight, count):
        try:
            with torch.no_grad():
                return layers(layers(x, weight) * (1 / count), weight)
        except ZeroDivisionError:
            return x

    def script(wrap):
        function, weight = wrap(f), randn(8, 8)
        for count in [2.0] * CALLS + [0.0] * 3 + [2.0]:
            yield function(randn(4, 8), weight, count), torch.is_grad_enabled()

    same_as_eager(script)
    assert counts["forward"]


def test_threads_share_a_model(counts):
    plain, inputs = network().requires_grad_(False), [randn(4, 8) for _ in range(4)]
    model, results = framefuse.compile(plain), {}
    for x in inputs * 2:
        model(x)

    def work(k):
        results[k] = [model(inputs[k]) for _ in range(10)]

    threads = [threading.Thread(target=work, args=(k,)) for k in range(4)]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    torch.testing.assert_close(results, {k: [plain(x)] * 10 for k, x in enumerate(inputs)})
    assert counts["forward"] > 5


def test_a_busy_thread_puts_recording_off():
    stop = threading.Event()
    thread = threading.Thread(target=lambda: stop.wait(), daemon=True)
    thread.start()
    assert not recorder.Recorder.is_undisturbed()
    stop.set()
    thread.join()


def test_an_idle_pool_does_not():
    others = recorder.Recorder.is_undisturbed()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        assert recorder.Recorder.is_undisturbed() == others


def test_a_kernel_that_the_tape_misses_is_not_recorded(counts, always_fuse, monkeypatch):
    monkeypatch.setitem(launch._NAMES, "is_watched", lambda: False)

    def script(wrap):
        model = wrap(network(nn.GELU()).requires_grad_(False))
        yield from (model(randn(4, 8)) for _ in range(CALLS))

    same_as_eager(script)
    assert framefuse.stats().kernels and not counts


@needs_gpu
def test_memory_goes_with_the_model(counts):
    def train():
        model = framefuse.compile(nn.Sequential(*(nn.Linear(512, 512) for _ in range(8))).cuda())
        for _ in range(CALLS):
            model(randn(64, 512)).sum().backward()

    def allocated():
        gc.collect()
        return torch.cuda.memory_allocated()

    train()
    before = allocated()
    train()
    assert allocated() <= before and counts["capture"] >= 2


@needs_gpu
def test_the_users_own_streams_and_capture(counts):
    plain, x = network().requires_grad_(False), randn(4, 8)
    model, stream, graph = framefuse.compile(plain), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(CALLS):
            torch.cuda._sleep(1_000_000)
            out = model(x.mul_(1.1))
    torch.cuda.current_stream().wait_stream(stream)
    torch.testing.assert_close(out, plain(x))
    with torch.cuda.graph(graph):
        out = model(x)
    x.neg_()
    graph.replay()
    torch.testing.assert_close(out, plain(x))
    assert counts["forward"]


@needs_gpu
def test_the_user_captures_a_training_step(counts):
    def script(wrap):
        model, x = wrap(network(nn.Dropout())), randn(4, 8)
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        for _ in range(CALLS):
            model(x).sum().backward()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(CALLS):
                model(x).sum().backward()
        torch.cuda.current_stream().wait_stream(stream)
        yield gradients(model)
        model.zero_grad()
        with torch.cuda.graph(graph):
            model(x).sum().backward()
        for _ in range(2):
            x.neg_()
            graph.replay()
            yield gradients(model), model(x).detach()

    same_as_eager(script)
    assert counts["backward"]


@needs_gpu
def test_recordings_keep_to_their_share_of_memory(counts, monkeypatch):
    share = 64 << 20
    monkeypatch.setattr(recorder, "_INSISTENT_SHARE", share / torch.cuda.mem_get_info()[1])
    plain = nn.Sequential(*(nn.Linear(512, 512) for _ in range(8))).cuda()
    model = framefuse.compile(plain, mode="reduce-overhead")
    gc.collect()
    for rows in range(500, 520):
        for _ in range(4):
            model(randn(rows, 512)).sum().backward()
    held = recorder.current_recorder(plain[0].weight.device).recordings
    assert 0 < counts["capture"] < 5 and sum(each.size for each in held) < 2 * share


@needs_gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention_draws_eagers_numbers(dtype, counts):
    def f(x, weight):
        for _ in range(3):
            x = F.scaled_dot_product_attention(x @ weight, x, x, dropout_p=0.3, is_causal=True)
        return x

    def script(wrap):
        function, weight = wrap(f), randn(64, 64, dtype=dtype).div(8).requires_grad_()
        for _ in range(CALLS):
            out = function(randn(2, 2, 64, 64, dtype=dtype), weight)
            yield out, torch.autograd.grad(out.mean(), weight)

    same_as_eager(script, rtol=2e-2)
    assert counts["backward"]


@needs_gpu
def test_a_fused_loss_does_not_wait_for_the_device(counts, always_fuse):
    def f(x, weight):
        out = layers(x, weight)
        return F.mse_loss(out / out.abs().mean(), x) + weight.square().sum()

    def script(wrap):
        function, weight = wrap(f), randn(8, 8, requires_grad=True)
        for _ in range(CALLS):
            yield (loss := function(randn(4, 8), weight)), torch.autograd.grad(loss, weight)

    same_as_eager(script, rtol=2e-3)
    assert counts["backward"] >= 3


@needs_gpu
def test_a_mask_made_only_for_compilers_keeps_the_random_stream():
    def f(x):
        mask = None
        if torch.compiler.is_compiling():
            mask = (torch.arange(64, device=DEVICE)[:, None] >= 0).expand(1, 1, 64, 64)
        return F.scaled_dot_product_attention(x, x, x, attn_mask=mask, dropout_p=0.3)

    same_as_eager(lambda wrap: [wrap(f)(randn(2, 2, 64, 64))], rtol=1e-3)


@needs_gpu
def test_a_spoilt_capture_leaves_torch_working(counts, monkeypatch):
    play = recorder.Memory.play

    def waiting(memory, step):
        play(memory, step)
        if torch.cuda.is_current_stream_capturing():
            torch.cuda.current_stream().synchronize()

    def script(wrap):
        model = wrap(network(nn.Dropout()))
        yield from (model(randn(4, 8)) for _ in range(CALLS))

    with monkeypatch.context() as patch:
        patch.setattr(recorder.Memory, "play", waiting)
        same_as_eager(script)
    assert not counts
    framefuse.reset()
    same_as_eager(script)
    torch.cuda.empty_cache()
    assert counts["forward"]
