"""Trains on two processes, over gloo on the loopback interface. test_optim.py runs it."""

import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.testing import assert_close

import halftile.torch as htt

RECIPES = [("AdamW", dict(amsgrad=True)), ("SGD", dict(momentum=0.9)), ("SGD", {})]


def network(dtype):
    """Its rows divide unevenly between two ranks, and the last layer leaves one rank none."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 33), nn.Tanh(), nn.Linear(33, 1)).to(dtype)
    torch.manual_seed(dist.get_rank())
    return model


def train(model, optimizer, steps):
    for step in steps:
        generator = torch.Generator().manual_seed(2 * step + dist.get_rank())
        x = torch.randn(4, 16, generator=generator).to(next(model.parameters()).dtype)
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    whole = [p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters()]
    return torch.cat([p.detach().flatten() for p in whole])


def on_each_rank(tensor):
    gathered = [torch.empty_like(tensor) for _ in range(2)]
    dist.all_gather(gathered, tensor)
    return gathered


def ddp_ranks_stay_equal():
    model = nn.parallel.DistributedDataParallel(network(torch.bfloat16))
    for step in range(3):
        optimizer = htt.optim.AdamW(model.parameters())
        assert torch.equal(*on_each_rank(train(model, optimizer, [step, step + 3])))


def fsdp_follows_pytorch(mesh, name, options):
    def run(module, dtype):
        model = fully_shard(network(dtype), mesh=mesh)
        optimizer = getattr(module, name)(model.parameters(), lr=0.01, **options)
        start = train(model, optimizer, [])
        return train(model, optimizer, range(4)).float() - start.float()

    expected = run(torch.optim, torch.float32)
    assert_close(run(htt.optim, torch.float32), expected)
    assert torch.cosine_similarity(run(htt.optim, torch.bfloat16), expected, 0) > 0.9


def fsdp_resumes(mesh, name, options, folder):
    def build():
        model = fully_shard(network(torch.float16), mesh=mesh)
        return model, getattr(htt.optim, name)(model.parameters(), **options)

    def state(pair):
        return dict(zip(["model_state_dict", "optim_state_dict"], get_state_dict(*pair)))

    first, resumed = build(), build()
    train(*first, range(2))
    dcp.save(state(first), checkpoint_id=folder)
    dcp.load(loaded := state(resumed), checkpoint_id=folder)
    set_state_dict(*resumed, **loaded)
    assert torch.equal(train(*resumed, range(2, 5)), train(*first, range(2, 5)))


def shards_have_their_own_noise_and_copies_share_it(mesh):
    for placement, low, high in (Shard(0), 0.45, 0.55), (Replicate(), 1, 1):
        p = distribute_tensor(torch.ones(8000, dtype=torch.bfloat16), mesh, [placement])
        p.grad = DTensor.from_local(torch.ones(8000, dtype=p.dtype), mesh, [Partial()])
        version = p._version
        htt.optim.SGD([p], lr=2**-10).step()
        assert low <= torch.eq(*on_each_rank(p.to_local())).float().mean() <= high
        assert abs(p.full_tensor().float().mean() - (1 - 2**-9)) < 2**-13
        assert p._version > version


def main(rank, folder):
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(seconds=100), 2, rank)
    mesh = dist.init_device_mesh("cpu", (2,))
    ddp_ranks_stay_equal()
    for index, recipe in enumerate(RECIPES):
        fsdp_follows_pytorch(mesh, *recipe)
        fsdp_resumes(mesh, *recipe, f"{folder}/{index}")
    shards_have_their_own_noise_and_copies_share_it(mesh)
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(main, (sys.argv[1],), nprocs=2, start_method="fork")
