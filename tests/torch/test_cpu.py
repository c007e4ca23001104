"""The engine in the place of torch's own CPU routines. Sums of small whole numbers are exact."""

import multiprocessing
import os

import pytest
import torch
import torch.nn.functional as F
from compare import Comparison

import framefuse
from framefuse.backends.torch.cpu import embeddings, products


@pytest.fixture(autouse=True)
def always_substitute(monkeypatch):
    monkeypatch.setattr(products, "beats_torch", lambda dtype: True)
    monkeypatch.setattr(products, "gains", lambda *facts: True)
    monkeypatch.setattr(embeddings, "LEAST_BYTES", 0)


def whole(*shape, dtype=torch.float32):
    return torch.randint(-3, 4, shape).to(dtype)


def compiled(function, **arguments):
    return framefuse.compile(function, fullgraph=True, **arguments)


PRODUCTS = {
    "linear": (F.linear, (2, 37, 301), (531, 301), (531,)),
    "tall": (F.linear, (301, 270), (263, 270)),
    "few rows": (F.linear, (3, 300), (300, 300), (300,)),
    "addmm": (torch.addmm, (530,), (20, 300), (300, 530)),
    "by columns": (lambda a, b: a.transpose(0, 1) @ b.T, (5, 7, 33), (19, 33)),
    "batch": (lambda a, b: torch.matmul(a, b.mT), (2, 3, 17, 9), (2, 3, 21, 9)),
    "strided": (lambda a, b: a[:, ::2].mm(b[::2, 1::2]), (13, 40), (40, 38)),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", PRODUCTS)
def test_products_and_their_gradients_are_exact(name, dtype):
    function, *shapes = PRODUCTS[name]
    torch.set_num_threads(2)
    given = [whole(*shape, dtype=dtype).requires_grad_() for shape in shapes]
    want, got = function(*given), compiled(lambda *given: function(*given))(*given)
    assert "Product" in got.grad_fn.name()
    for cotangent in (whole(*want.shape, dtype=dtype), want.new_ones(()).expand_as(want)):
        both = [torch.autograd.grad(y, given, cotangent, retain_graph=True) for y in (want, got)]
        assert all(map(torch.equal, *both))
    assert torch.equal(want.relu_(), got.relu_()) and want.stride() == got.stride()


def test_a_product_takes_a_gradient_of_symbolic_zeros():
    a, b = whole(20, 30).requires_grad_(), whole(30, 40).requires_grad_()
    compiled(lambda a, b: a @ b)(a, b).sgn().sum().backward()
    assert not a.grad.any() and not b.grad.any()


def test_products_under_autocast_are_rounded_once():
    given = [whole(*shape).requires_grad_() for shape in ((40, 300), (24, 300), (24,))]
    with torch.autocast("cpu", torch.bfloat16):
        want, got = F.linear(*given), compiled(lambda *given: F.linear(*given))(*given)
    assert "Product" in got.grad_fn.name()
    cotangent = whole(40, 24, dtype=torch.bfloat16)
    outcomes = [(y, *torch.autograd.grad(y, given, cotangent)) for y in (want, got)]
    Comparison(exact=True).check(*outcomes)


def test_higher_and_batched_derivatives():
    def f(indices, table, weight, bias):
        return F.linear(F.embedding(indices, table, padding_idx=-1), weight, bias)

    shapes, indices = ((3, 8), (8, 8), (8,)), torch.tensor([0, 2, 0])
    given = [indices, *(torch.randn(n, dtype=torch.float64, requires_grad=True) for n in shapes)]
    assert torch.autograd.gradcheck(
        lambda *rest: compiled(f)(indices[::2], *rest), given[1:], check_batched_grad=True
    )
    seconds = []
    for function in (f, compiled(f)):
        first = torch.autograd.grad(function(*given).sin().sum(), given[1:], create_graph=True)
        seconds.append(torch.autograd.grad(sum(g.square().sum() for g in first), given[1:]))
    Comparison().check(*seconds)


def test_the_gradient_of_a_table_skips_its_padding():
    def f(indices, table):
        return F.embedding(indices, table, padding_idx=1).mul_(2)

    indices, table = torch.tensor([[0, 1], [3, 0]]), whole(5, 4).requires_grad_()
    results = [function(indices, table) for function in (f, compiled(f))]
    assert "Embedding" in results[1].grad_fn.next_functions[0][0].name()
    assert torch.equal(*(torch.autograd.grad(y.square().sum(), table)[0] for y in results))


def test_operands_that_do_not_fit_raise_torchs_error():
    f = framefuse.compile(lambda x, w: F.linear(x, w), dynamic=True)
    f(whole(9, 16), whole(12, 16))
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        f(whole(9, 16), whole(12, 17))


def test_work_runs_on_torchs_threads_and_survives_a_fork():
    f = compiled(lambda x: ((x @ x) * 2 + 1).relu())
    x = whole(512, 512)
    torch.set_num_threads(2)
    want = ((x @ x) * 2 + 1).relu().numpy()
    f(x)
    threads = set(os.listdir("/proc/self/task"))
    with framefuse.config.patch(num_threads=64):
        assert (f(x).numpy() == want).all()
    assert set(os.listdir("/proc/self/task")) <= threads

    def in_child():
        os._exit(int((f(x).numpy() != want).any()))

    child = multiprocessing.get_context("fork").Process(target=in_child, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0
