"""Training from start to end: a loss curve, and two processes that share their gradients."""

import copy
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from compare import Comparison
from torch import nn

import framefuse

DEVICE = os.environ.get("ACCEPTANCE_DEVICE", "cpu")
TEXT = b"a compiled model should learn just what the plain one learns. " * 4
WIDTH, LENGTH = 32, 16


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.before_attention, self.before_feed = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.register_buffer("future", torch.ones(LENGTH, LENGTH, dtype=torch.bool).triu(1))

    def forward(self, x):
        parts = self.qkv(self.before_attention(x)).split(WIDTH, dim=2)
        q, k, v = (part.unflatten(2, (2, -1)).transpose(1, 2) for part in parts)
        scores = (q @ k.mT / 4).masked_fill(self.future, -torch.inf)
        x = x + self.out((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.before_feed(x))) * 2)


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(128, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.Sequential(Block(), Block(), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 128))

    def forward(self, text):
        logits = self.blocks(self.tokens(text[:, :-1]) + self.places.weight)
        return F.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten())


def batches(count, device=DEVICE):
    windows = torch.tensor(list(TEXT)).unfold(0, LENGTH + 1, 1)
    starts = torch.randint(len(windows), (count, 4), generator=torch.Generator().manual_seed(0))
    return windows[starts].to(device)


def loss_curve(model):
    optimiser, losses = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.8), []
    for text in batches(200):
        optimiser.zero_grad()
        loss = model(text)
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    return torch.tensor(losses)


def test_a_small_gpt_has_eagers_loss_curve(always_fuse):
    torch.manual_seed(0)
    model = GPT().to(DEVICE)
    got = loss_curve(framefuse.compile(copy.deepcopy(model), fullgraph=True))
    want = loss_curve(model)
    assert want[-10:].mean() < want[0] / 4
    Comparison(rtol=2e-4).check(want, got)
    assert framefuse.stats().graphs == 1 and framefuse.stats().kernels


def gradients(model, text):
    model.zero_grad()
    model(text).backward()
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def be_one_rank(rank, folder):
    """Half of the batch, with the model compiled inside the wrapper and then outside it."""
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", world_size=2, rank=rank)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model, half = GPT(), batches(1, "cpu")[0].chunk(2)[rank]
    parallel = nn.parallel.DistributedDataParallel
    found = []
    for wrapped in (
        parallel(framefuse.compile(copy.deepcopy(model), fullgraph=True)),
        framefuse.compile(parallel(model)),
    ):
        framefuse.reset()
        found.append(gradients(wrapped, half))
        assert framefuse.stats().graphs
    torch.save(found, f"{folder}/{rank}.pt")
    torch.distributed.destroy_process_group()


@pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")
def test_two_processes_match_the_gradients_of_one(tmp_path):
    environment = {
        **os.environ,
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "FRAMEFUSE_LOGS": "graph",
        "FRAMEFUSE_SUPPRESS_ERRORS": "0",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    logs = [tmp_path / f"{rank}.log" for rank in range(2)]
    ranks = []
    for rank, log in enumerate(logs):
        with log.open("w") as stream:
            command = [sys.executable, __file__, str(rank), str(tmp_path)]
            ranks.append(subprocess.Popen(command, env=environment, stderr=stream))
    try:
        codes = [process.wait(timeout=240) for process in ranks]
    finally:
        for process in ranks:
            process.kill()
    assert codes == [0, 0], [log.read_text()[-2000:] for log in logs]
    torch.manual_seed(0)
    want = gradients(GPT(), batches(1, "cpu")[0])
    for rank, log in enumerate(logs):
        Comparison().check([want, want], torch.load(tmp_path / f"{rank}.pt"))
        assert f"[rank {rank}] [framefuse.graph]" in log.read_text()


if __name__ == "__main__":
    be_one_rank(int(sys.argv[1]), sys.argv[2])
