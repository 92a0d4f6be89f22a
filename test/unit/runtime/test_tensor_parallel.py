"""Column-parallel and row-parallel layers in two processes, against one process."""

import datetime
import functools
import os
import subprocess
import sys
import warnings

import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional

import opt_fuse
from launch_kernels import layer, linear_oracle
from opt_fuse.kernels import w8a8
from opt_fuse.runtime.torch.backend import backend
from stand_in import StandIn

RANKS, M, N, K = 2, 4, 32, 64


def column_parallel(x, w, w_scale):
    part = w8a8.linear(x, w, w_scale)
    parts = part.new_empty(RANKS * len(x), len(w))
    dist.all_gather_into_tensor(parts, part)
    return torch.cat(parts.chunk(RANKS), 1)


def row_parallel(codes, x_scale, w, w_scale, reduce):
    """The sum is of integers, so it has the bits of one process's."""
    return w8a8.dequantize(reduce(w8a8.matmul(codes, w)), x_scale, w_scale)


def in_place(product):
    dist.all_reduce(product)
    return product


def asynchronous(product):
    dist.all_reduce(product, async_op=True).wait()
    return product


def by_a_functional_collective(product):
    return functional.wait_tensor(functional.all_reduce(product, "sum", dist.group.WORLD))


def scattered_and_gathered(product):
    part = product.new_empty(len(product) // RANKS, N)
    dist.reduce_scatter_tensor(part, product)
    dist.all_gather_into_tensor(product, part)
    return product


def ways(function, rank):
    """Only one rank checks and times, so a collective that those repeated would not pair up."""
    options = {"fusion": "auto", "strict": True, "executor": "triton", "verify": rank == 0}
    yield opt_fuse.fuse(function, **options)
    yield (
        opt_fuse.fuse(function, **options)
        if rank
        else opt_fuse.fuse(function, pure=True, **options)
    )
    yield torch.compile(function, backend=backend, options=options)
    yield functools.partial(by_capture, function)


def by_capture(function, *args):
    program = opt_fuse.capture(function, *args).optimize()
    return program.run(*filter(torch.is_tensor, args), executor="triton")


def work(rank, store):
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{store}", timeout, RANKS, rank)
    warnings.simplefilter("error", opt_fuse.FallbackWarning)
    count = dist.group.WORLD._get_sequence_number_for_group
    x, w, w_scale = layer(M, N, K)
    with StandIn("h100") as gpu:
        shards = w.chunk(RANKS)[rank].clone(), w_scale.chunk(RANKS)[rank].clone()
        for call in ways(column_parallel, rank):
            for each in (x, -x, x + 1):
                collectives, launches = count(), len(gpu.launches)
                assert torch.equal(call(each, *shards), linear_oracle(each, w, w_scale))
                assert count() == collectives + 1
            # Dynamo's form of the collective has a copy after it, which merges with the `cat`.
            names = [each.name for each in gpu.launches[launches:] if each.name != "fused_copy_cat"]
            assert names == ["fused_quantize_matmul_dequantize"]
        for reduce in (in_place, asynchronous, by_a_functional_collective, scattered_and_gathered):
            for call in ways(row_parallel, rank):
                for each in (x, -x):
                    codes, x_scale = w8a8.quantize(each)
                    left, right = (it.chunk(RANKS, 1)[rank].clone() for it in (codes, w))
                    result = call(left, x_scale, right, w_scale, reduce)
                    assert torch.equal(result, linear_oracle(each, w, w_scale)), reduce
    dist.destroy_process_group()


def test_two_processes_give_the_bits_of_one(tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    commands = [[sys.executable, __file__, str(rank), tmp_path / "store"] for rank in range(RANKS)]
    processes = [subprocess.Popen(each, env=environment) for each in commands]
    try:
        assert [each.wait(600) for each in processes] == [0] * RANKS
    finally:
        for each in processes:
            each.kill()


if __name__ == "__main__":
    work(int(sys.argv[1]), sys.argv[2])
