"""Attention is found however it is written, and skipping masked keys changes no result."""

from unittest import mock

import numpy as np
import pytest
from gpu_machines import WITH_GPU, machine_named, machines

import framefuse
from framefuse.backends.triton import backend
from framefuse.backends.triton.attention import masking, planning

machine = machines("interpreter", *WITH_GPU)


@pytest.fixture(autouse=True)
def skipping_in_short_rows():
    with mock.patch.object(masking, "_FEWEST_KEYS", 100):
        yield


def operands(dtype, length=150, width=12):
    q, k, v = np.random.default_rng(0).standard_normal((3, 2, length, width)).astype(dtype)
    return q, k, v[..., :-2].copy(), np.arange(length)


def softmax(x):
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


def causal(q, k, v, at):
    return softmax(np.where(at[:, None] >= at, q @ k.swapaxes(1, 2) * 0.2, -np.inf)) @ v


def documents_with_alibi(q, k, v, at):
    scores = q @ k.transpose(0, 2, 1) - np.abs(at[:, None] - at).astype(q.dtype) / 8
    scores = np.where(at[:, None] // 70 != at // 70, -3e4, scores)
    return softmax(scores) @ v


def in_place_with_a_bias(q, k, v, at):
    scores = q @ k.swapaxes(1, 2) / 5
    scores += (1 - np.tril(np.ones_like(scores[0]))) * -1e9
    weights = np.exp(scores - np.max(scores, axis=-1, keepdims=True))
    weights /= np.sum(weights, axis=-1, keepdims=True)
    return (weights @ v).transpose(1, 0, 2).reshape(len(at), -1)


def normalised_afterwards(q, k, v, at):
    scores = np.einsum("bid,bjd->bij", q, k) / np.sqrt(12)
    weights = np.exp(scores - scores.max(-1)[..., None])
    return np.einsum("bij,bje->bie", weights, v) / weights.sum(-1)[..., None]


def by_the_log_sum_exp(q, k, v, at):
    kept = (at[:, None] >= at).astype(q.dtype)
    scores = q @ k.swapaxes(1, 2) * kept - 1e10 * (1 - kept)
    top = scores.max(-1, keepdims=True)
    total = top + np.log(np.exp(scores - top).sum(-1, keepdims=True))
    return np.exp(scores - total) @ v, total


def scaled_in_the_exponent(q, k, v, at):
    scores = np.where(at[:, None] >= at, q @ k.swapaxes(1, 2), -np.inf) + v[:, None, :, 0]
    weights = np.exp2((scores - scores.max(-1, keepdims=True)) * 2)
    return weights / weights.sum(-1, keepdims=True) @ v


def with_no_maximum_and_an_empty_row(q, k, v, at):
    weights = np.exp(np.where(at[:, None] > at, q @ k.swapaxes(1, 2), -np.inf))
    return weights @ v / (weights.sum(-1, keepdims=True) + 1e-6)


def widened_by_its_scale(q, k, v, at):
    return softmax(q @ k.swapaxes(1, 2) / np.sqrt(12) - v[:, None, :, 0]) @ v


def fused(machine):
    return [source for source in machine.sources if "fade" in source.text]


@pytest.mark.parametrize(
    "fn, dtype, skips",
    [
        (causal, np.float16, True),
        (documents_with_alibi, np.float16, True),
        (in_place_with_a_bias, np.float32, True),
        (normalised_afterwards, np.float32, False),
        (widened_by_its_scale, np.float16, True),
        (by_the_log_sum_exp, np.float32, True),
        (scaled_in_the_exponent, np.float16, True),
        (with_no_maximum_and_an_empty_row, np.float32, True),
    ],
)
def test_spellings(machine, fn, dtype, skips):
    machine.check(fn, *operands(dtype), rtol=4e-3 if dtype == np.float16 else 2e-5)
    (source,) = fused(machine)
    assert ("stop" in source.text) == skips


@pytest.mark.parametrize("name", ["simulated cupy", "gpu cupy"])
def test_cupys_einsum_of_halves(name):
    def f(q, k, v, at):
        scores = np.einsum("bid,bjd->bij", q, k, optimize=True) / 4
        return np.einsum("bij,bje->bie", softmax(scores), v)

    with machine_named(name) as machine:
        machine.check(f, *operands(np.float16, 40), rtol=1e-2)
    assert fused(machine)


def test_a_list_of_heads(machine):
    def f(q, k, v, at):
        return np.hstack([softmax(q[head] @ k[head].T) @ v[head] for head in range(2)])

    machine.check(f, *operands(np.float32, 40), rtol=2e-5)
    assert len(fused(machine)) == 2


def test_numbers_that_turn_out_not_to_mask(machine):
    def f(q, k, v, at, fill, scale):
        return softmax(np.where(at[:, None] >= at, q @ k.swapaxes(1, 2), fill) * scale) @ v

    for numbers in [(-np.inf, 0.2), (0.0, 0.2), (-1e4, -0.2), (-1e4, 1e-4)]:
        machine.check(f, *(x[:1] for x in operands(np.float32)[:3]), np.arange(150), *numbers)
    (source,) = fused(machine)
    assert "stop" in source.text


def test_a_window_within_captured_documents_of_any_length(machine):
    captured = {}

    def f(q, k, v, at):
        same = captured["ids"][:, None] == captured["ids"]
        near = abs(at[:, None] - at) < 40
        return softmax(np.where(same & near, q @ k.swapaxes(1, 2) / 5, -np.inf)) @ v

    for length in (130, 141, 135):
        captured["ids"] = machine.place(np.arange(length) // 50)
        machine.check(f, *operands(np.float16, length), rtol=4e-3)
    assert framefuse.stats().graphs == len(fused(machine)) == 2


def test_heads_of_any_width(machine):
    """The second is wider than the block that was chosen for the first."""
    for width in (12, 40):
        machine.check(causal, *operands(np.float16, 110, width), rtol=4e-3, dynamic=True)
    assert framefuse.stats().graphs == len(fused(machine)) == 1


@pytest.mark.parametrize("width, huge", [(60, 2**30), (70, 0)])
def test_heads_whose_products_the_library_would_win(machine, monkeypatch, width, huge):
    monkeypatch.setattr(backend, "beats_library", lambda node: False)
    monkeypatch.setattr(planning, "_HUGE_BYTES", huge)
    machine.check(causal, *operands(np.float64, 80, width), rtol=1e-11, kernels=1)
    assert fused(machine)


def test_memory_is_linear_in_the_length():
    with machine_named("gpu cupy") as gpu:
        args = gpu.place(operands(np.float16, 2**17))  # the scores would take 69 GB
        pool = gpu.cupy.cuda.MemoryPool()
        with gpu.cupy.cuda.using_allocator(pool.malloc):
            result = gpu.compile(causal)(*args)
        assert pool.total_bytes() < 2 * result.nbytes
        assert (result[:, 0] == args[2][:, 0]).all()


def test_masked_values_that_are_not_finite_still_spoil_the_result(machine):
    q, k, v, at = operands(np.float16)
    v[0, -1, 3] = np.inf
    with np.errstate(invalid="ignore"):
        machine.check(causal, q, k, v, at, kernels=1)


def test_a_row_with_every_key_masked_by_a_finite_number_takes_them_all(machine):
    def f(q, k, v, at):
        return softmax(np.where(at[:, None] > at + 70, q @ k.swapaxes(1, 2), -1e9)) @ v

    machine.check(f, *operands(np.float32))
    assert "stop" in fused(machine)[0].text


def test_weights_that_are_returned_are_not_fused_away(machine, monkeypatch):
    monkeypatch.setattr(backend, "beats_library", lambda node: False)

    def f(q, k, v, at):
        weights = softmax(q @ k.swapaxes(1, 2))
        return weights @ v, weights

    machine.check(f, *operands(np.float32, 70), library_calls=2)
    assert not fused(machine)
