"""A training loop as users write one."""

import json
import sys
from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import nn

import vitmask


class Block(nn.Module):
    def __init__(self, offset=0.0, batch_first=True, dropout=0.1):
        super().__init__()
        self.norm = nn.LayerNorm(32)
        self.attn = nn.MultiheadAttention(32, 2, dropout=dropout, batch_first=batch_first)
        with torch.no_grad():
            self.attn.in_proj_bias[32:] = offset * torch.randn(64)

    def forward(self, tokens):
        normed = self.norm(tokens)
        return tokens + self.attn(normed, normed, normed, need_weights=False)[0]


class Net(nn.Module):
    def __init__(self, seed=0, **options):
        torch.manual_seed(seed)
        super().__init__()
        self.embed, self.block = nn.Linear(8, 32), Block(**options)
        self.norm, self.head = nn.BatchNorm1d(32), nn.Linear(32, 4)

    def forward(self, patches):
        return self.head(self.norm(self.block(self.embed(patches)).mean(1)))


def batch(step):
    generator = torch.Generator().manual_seed(step)
    labels = torch.randint(4, (12,), generator=generator)
    return torch.randn(12, 20, 8, generator=generator) + F.one_hot(labels, 8)[:, None], labels


def fit(model, run=None, steps=range(1, 5), autocast=None, call=None, spoil=lambda step, patches: patches):
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    with run or nullcontext():
        for step in steps:
            patches, labels = batch(step)
            with torch.autocast("cpu", autocast, enabled=autocast is not None):
                loss = F.cross_entropy((model if call is None else call)(spoil(step, patches)), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if run:
                run.log({"train/loss": loss}, step=step)
        if run:
            run.log({"val/top1": 80.0, "val/loss": loss}, step=step)
    return model.state_dict() | {"random state": torch.get_rng_state()}


def as_rank(rank, folder):
    torch.distributed.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=2)
    steps = range(1 + 10 * rank, 4 + 10 * rank)
    plain = fit(nn.parallel.DistributedDataParallel(Net()), steps=steps)
    model = nn.parallel.DistributedDataParallel(Net())
    watched = fit(model, vitmask.watch(model, folder / "good", probe_every=1), steps)
    torch.testing.assert_close(watched, plain, rtol=0, atol=0)

    sharded = nn.Sequential(nn.parallel.DistributedDataParallel(Net()))  # rank 0 alone would hang in it
    fit(sharded, vitmask.watch(sharded, folder / "sharded"), steps)

    def spoil(step, patches):
        return patches * torch.nan if step == 12 else patches

    try:
        fit(model, vitmask.watch(model, folder / "bad"), steps, spoil=spoil)
    except vitmask.errors.NonFiniteError as error:
        (folder / f"error{rank}.json").write_text(json.dumps(str(error)))
        sys.exit(0)
    sys.exit(1)
