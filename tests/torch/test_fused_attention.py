"""`flex_attention` and written-out attention as kernels, forward and backward.

Without a GPU the kernels run on CPU tensors in Triton's interpreter.
"""

import math
import os
import subprocess
import sys

import pytest
import torch
from torch.nn.attention import flex_attention as flex
from torch.utils.checkpoint import checkpoint

import framefuse
from framefuse.backends.torch import attention
from framefuse.backends.triton import compiler, programs
from framefuse.backends.triton.attention import masking
from framefuse.tracer.models.torch import attention as model

pytest.importorskip("triton")

DEVICE = os.environ.get("ACCEPTANCE_DEVICE", "cpu")
LENGTH = 70 if DEVICE == "cpu" else 333
FILL = -1e4  # a global float is an input of the graph, not a constant
TOLERANCE = {torch.float64: 1e-12, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 4e-2}


@pytest.fixture
def sources(monkeypatch):
    """The attention kernels that are made."""
    if DEVICE == "cpu":
        if compiler.triton_version().startswith("3.6"):
            pytest.skip("this Triton's interpreter does not run on NumPy 2.4")
        monkeypatch.setenv("TRITON_INTERPRET", "1")
        monkeypatch.setitem(attention.LIBRARIES, "cpu", "numpy")
        monkeypatch.setattr(model, "TRAINS_ON", ("cpu",))
    monkeypatch.setattr(masking, "_FEWEST_KEYS", 50)
    found, load = [], programs.Builder.load

    def load_and_collect(builder, rendered):
        made = (source for program in rendered for source in program.sources)
        found.extend(source for source in made if source.entry.startswith("attention"))
        return load(builder, rendered)

    monkeypatch.setattr(programs.Builder, "load", load_and_collect)
    torch.manual_seed(0)
    return found


def leaf(*shape, dtype=torch.float32):
    return torch.randn(shape, device=DEVICE).to(dtype).requires_grad_()


def operands(dtype=torch.float32, length=LENGTH, width=12):
    return [leaf(1, 2, length, width, dtype=dtype) for _ in range(3)]


def block_mask(mask_mod, rows=LENGTH, keys=LENGTH, batch=1):
    """One block, which is quicker to make than with `create_block_mask`."""
    counts = torch.ones(batch, 1, 1, dtype=torch.int32, device=DEVICE)
    options = {"BLOCK_SIZE": 1024, "mask_mod": mask_mod, "seq_lengths": (rows, keys)}
    return flex.BlockMask.from_kv_blocks(counts, counts[..., None] - 1, **options)


def plain_flex(q, k, v, score_mod=None, block_mask=None, scale=None, return_lse=False, **_):
    """On the CPU torch's own has no gradients."""
    k, v = (x.repeat_interleave(q.size(1) // k.size(1), 1) for x in (k, v))
    scores = q @ k.mT * (scale or q.size(-1) ** -0.5)
    point = torch.meshgrid(*(torch.arange(n, device=DEVICE) for n in scores.shape), indexing="ij")
    scores = score_mod(scores, *point) if score_mod else scores
    scores = scores.where(block_mask.mask_mod(*point), -math.inf) if block_mask else scores
    result = torch._safe_softmax(scores, -1) @ v
    return (result, scores.logsumexp(-1)) if return_lse else result


def with_gradients(function, tensors, learned=()):
    results = function(*tensors)
    results = results if isinstance(results, tuple) else (results,)
    ramps = [
        torch.arange(x.numel(), device=DEVICE).sin().view(x.shape).to(x.dtype) for x in results
    ]
    wanted = [x for x in (*tensors, *learned) if x.requires_grad]
    return [*results, *(torch.autograd.grad(results, wanted, ramps) if wanted else ())]


def check(compiled, plain, tensors, learned=(), widens=True):
    """Against float64, relative to the largest element."""
    wide = [x.double() if widens and x.is_floating_point() else x for x in tensors]
    got, want = with_gradients(compiled, tensors, learned), with_gradients(plain, wide, learned)
    for mine, theirs in zip(got, want, strict=True):
        bound = TOLERANCE[got[0].dtype] * max(theirs.nan_to_num(0, 0, 0).abs().max().item(), 1)
        torch.testing.assert_close(mine.double(), theirs.double(), rtol=0, atol=bound)
    return got


def check_flex(tensors, learned=(), dynamic=None, **options):
    compiled = framefuse.compile(flex.flex_attention, fullgraph=True, dynamic=dynamic)
    functions = [lambda *qkv, f=f: f(*qkv, **options) for f in (compiled, plain_flex)]
    return check(*functions, tensors, learned)


def check_written(function, tensors, dynamic=None, **options):
    compiled = framefuse.compile(function, fullgraph=True, dynamic=dynamic)
    return check(compiled, function, tensors, **options)


def causal(b, h, q, k):
    return q >= k


# flex_attention


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
def test_causal(sources, dtype):
    check_flex(operands(dtype, 2 * LENGTH), block_mask=block_mask(causal, 2 * LENGTH, 2 * LENGTH))
    assert len(sources) == 3 and all("stop" in source.text for source in sources)
    assert (framefuse.stats().kernels, framefuse.stats().library_calls) == (1, 0)
    if dtype is torch.bfloat16:
        assert all(image.cubin for image in compiler.compile_sources(sources, 90))


def test_grouped_heads_with_a_changed_score_and_the_log_sum_exp(sources):
    slopes = torch.rand(4, device=DEVICE)

    def capped(score, b, h, q, k):
        return torch.tanh(score / 3) * 3 - slopes[h] * (q - k).abs() / 8

    query = leaf(2, 20, 4, 8).transpose(1, 2)
    tensors = [query, leaf(1, 2, 37, 8), leaf(1, 2, 37, 24)]
    mask = block_mask(flex.noop_mask, 20, 37, batch=2)
    options = {"scale": 0.4, "enable_gqa": True, "return_lse": True}
    result, *_ = check_flex(tensors, score_mod=capped, block_mask=mask, **options)
    assert len(sources) == 3 and result.transpose(1, 2).is_contiguous()


def test_rows_with_no_keys_are_zero(sources):
    mask = flex.or_masks(
        lambda b, h, q, k: (q - k > 66) & (k % 2 == 0), lambda b, h, q, k: q // 3 == 1
    )
    result, *_ = check_flex(operands(), block_mask=block_mask(mask))
    assert len(sources) == 3 and not result[:, :, 6:60].any()


def test_many_keys_with_a_ragged_end(sources):
    check_flex([leaf(1, 1, n, 8, dtype=torch.float16) for n in (5, 530, 530)])
    assert sources[0].text.count("for step") == 2


@pytest.mark.parametrize("spoiled", ["key", "upstream"])
def test_what_is_masked_and_not_finite_still_spoils_gradients(sources, spoiled):
    tensors, upstream = operands(), torch.ones(1, 2, LENGTH, 12, device=DEVICE)
    (tensors[1].data[0, 0, -1] if spoiled == "key" else upstream[0, 0, 0])[3] = math.nan
    mine, theirs = (
        torch.autograd.grad(f(*tensors, block_mask=block_mask(causal)), tensors, upstream)
        for f in (framefuse.compile(flex.flex_attention, fullgraph=True), plain_flex)
    )
    torch.testing.assert_close(mine, theirs, equal_nan=True)
    assert "stop" in sources[2].text


def test_documents_of_any_length(sources):
    for length in (LENGTH, LENGTH + 9, LENGTH + 3):
        ids = torch.arange(length, device=DEVICE)[None] // (length // 2)
        mask = flex.and_masks(causal, lambda b, h, q, k, ids=ids: ids[b, q] == ids[b, k])
        check_flex(operands(torch.float16, length), block_mask=block_mask(mask, length, length))
    assert framefuse.stats().graphs == 2 and len(sources) == 6


def test_only_the_mask_mod_decides(sources):
    """As in an uncompiled call, though the list of blocks may be out of date."""
    reach = torch.tensor(3, device=DEVICE)
    mask = block_mask(lambda b, h, q, k: (q - k).abs() <= reach)
    for _ in range(2):
        check_flex([x.detach() for x in operands()], block_mask=mask)
        reach += 64
    assert len(sources) == 1


def test_learned_biases(sources):
    """In float64, since a gain's gradient is a long sum that nearly cancels."""
    shapes = (LENGTH, LENGTH), (2, 9), (2,)
    dense, by_distance, gain = (leaf(*shape, dtype=torch.float64) for shape in shapes)

    def biased(score, b, h, q, k):
        return score * gain[h].exp() + dense[q, k] + by_distance[h, (k - q).clamp(-4, 4)]

    learned = dense, by_distance, gain
    check_flex(operands(torch.float64), learned, score_mod=biased, block_mask=block_mask(causal))
    assert "atomic_add" in sources[1].text


@pytest.mark.parametrize("is_fused", [True, False])
def test_subscripts_are_those_of_single_indices(sources, is_fused):
    table = torch.randn(2, 20, 3, device=DEVICE)

    def changed(score, b, h, q, k):
        return score + table[h][q - 20][1] * (
            table[..., k, 0][h] if is_fused else table[h, k].sum()
        )

    def broadcast(score, b, h, q, k):
        return score + table[h, q, 1] * (table[h, k, 0] if is_fused else table[h, k].sum(-1))

    compiled = framefuse.compile(lambda *qkv: flex.flex_attention(*qkv, changed), fullgraph=True)
    check(compiled, lambda *qkv: plain_flex(*qkv, broadcast), operands(length=20))
    assert bool(sources) == is_fused


@pytest.mark.skipif(DEVICE != "cpu", reason="the failure would stop the GPU")
def test_a_captured_tensor_that_is_too_short_raises(sources):
    def attend(q, bias):
        return flex.flex_attention(q, q, q, lambda score, b, h, i, j: score + bias[j])

    compiled, q = framefuse.compile(attend, dynamic=True, fullgraph=True), leaf(1, 2, 20, 8)
    check(compiled, lambda q, x: plain_flex(q, q, q, lambda s, b, h, i, j: s + x[j]), [q, leaf(21)])
    with pytest.raises(IndexError):
        compiled(q, leaf(19))
    assert framefuse.stats().graphs == 1 and len(sources) == 3


def test_wrong_arguments_raise_as_they_do_uncompiled():
    tensors = [x.detach() for x in operands(length=8)]
    with pytest.raises(ValueError, match="block_mask was created for"):
        framefuse.compile(flex.flex_attention)(*tensors, block_mask=block_mask(causal, 9, 9))


def test_the_other_compiler_is_not_loaded():
    script = """if True:
        import sys, torch, framefuse
        from torch.nn.attention.flex_attention import flex_attention
        x, before = torch.randn(1, 1, 8, 4), set(sys.modules)
        attend = framefuse.compile(flex_attention, fullgraph=True)
        attend(x, x, x, lambda score, b, h, q, k: score + x[b, h, k, 0])
        assert "torch._dynamo" not in set(sys.modules) - before"""
    subprocess.run([sys.executable, "-c", script], check=True)


# Written out


def with_a_triangle(q, k, v):
    allowed = torch.ones(q.size(2), k.size(2), dtype=torch.bool, device=q.device).tril()
    scores = q @ k.transpose(-2, -1) / math.sqrt(q.size(-1))
    return torch.softmax(scores.masked_fill(~allowed, -math.inf), dim=-1) @ v


def with_einsum(q, k, v):
    at = torch.arange(q.size(2), device=q.device)
    scores = torch.einsum("bhid,bhjd->bhij", q, k)
    scores = torch.where((at[:, None] - at).abs() < 9, scores, -1e9) * 0.25
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    return torch.einsum("bhij,bhjd->bihd", weights / weights.sum(-1, keepdim=True), v)


def with_heads_in_the_batch(q, k, v):
    shape = (*q.shape[:3], -1)
    scores = torch.bmm(q.flatten(0, 1) * 0.3, k.flatten(0, 1).mT).view(shape)
    bias = torch.full(scores.shape[2:], torch.finfo(q.dtype).min, dtype=q.dtype, device=q.device)
    weights = (scores + bias.triu(-65)).view(-1, *scores.shape[2:]).softmax(-1)
    return torch.bmm(weights, v.flatten(0, 1))


def in_place_and_by_the_log_sum_exp(q, k, v):
    scores = torch.einsum("bhid,bhjd->bhij", [q, k])
    scores /= 3
    scores[..., torch.ones(scores.shape[2:], dtype=torch.bool, device=q.device).triu(1)] = FILL
    return (scores - scores.logsumexp(-1, keepdim=True)).exp() @ v


def divided_afterwards(q, k, v):
    bias = torch.full((q.size(2), k.size(2)), -math.inf, dtype=q.dtype, device=q.device).triu(1)
    scores = torch.baddbmm(bias, q[0], k[0].mT, alpha=0.3)
    weights = (scores - scores.detach().amax(-1, keepdim=True)).exp()
    return weights @ v[0] / weights.sum(-1, keepdim=True)


@pytest.mark.parametrize(
    "function, dtype, dynamic",
    [
        (with_a_triangle, torch.bfloat16, None),
        (with_a_triangle, torch.float32, True),
        (with_einsum, torch.float32, None),
        (with_heads_in_the_batch, torch.float32, None),
        (in_place_and_by_the_log_sum_exp, torch.float16, True),
        (divided_afterwards, torch.float32, None),
    ],
)
def test_spellings(sources, function, dtype, dynamic):
    check_written(function, operands(dtype), dynamic)
    assert len(sources) == 3 and all("stop" in source.text for source in sources)


def test_shared_operands_a_learned_bias_and_autocast(sources):
    def attend(x, memory, bias):
        with torch.autocast(DEVICE, torch.float16):
            return (x @ memory.T + bias).softmax(-1) @ memory

    check_written(attend, [leaf(2, 20, 4), leaf(24, 4), leaf(24)], widens=False)
    assert len(sources) == 3


def test_the_result_may_be_changed_and_differentiated_twice(sources):
    def changed(function):
        return lambda *qkv: function(*qkv).mul_(2)

    def twice(function):
        return lambda *qkv: torch.autograd.grad(function(*qkv).sum(), qkv[0], create_graph=True)

    def again(q, k, v):
        return checkpoint(with_a_triangle, q, k, v, use_reentrant=False).sin()

    compiled = framefuse.compile(with_a_triangle, fullgraph=True)
    for use in (changed, twice):
        check(use(compiled), use(with_a_triangle), operands(length=20))
    check_written(again, operands(length=20))
    assert len(sources) == 6


def test_weights_that_are_used_elsewhere_are_kept(sources):
    def attend(q, k, v):
        weights = (q @ k.mT).softmax(-1)
        return weights @ v, weights

    def across(q, k, v):
        return (q @ k.mT).softmax(-2) @ v

    def turned(q, k, v):
        scores = q @ k.mT
        return (scores + scores.mT).softmax(-1) @ v

    for function in (attend, across, turned):
        check_written(function, operands(length=20))
    assert not sources


def test_what_only_resembles_a_softmax_is_not_fused(sources):
    def constant_divisor(q, k, v):
        scores = q @ k.mT
        return (scores - scores.logsumexp(-1, keepdim=True).detach()).exp() @ v

    def one_maximum_detached(q, k, v):
        scores = q @ k.mT
        top = scores.amax(-1, keepdim=True)
        return (scores - top).exp() / (scores - top.detach()).exp().sum(-1, keepdim=True) @ v

    def changed_under_a_view(q, k, v):
        scores = q @ k.mT
        view = scores.view(scores.shape)
        scores *= 2
        return view.softmax(-1) @ v

    for function in (constant_divisor, one_maximum_detached, changed_under_a_view):
        check_written(function, operands(length=20))
    assert not sources
