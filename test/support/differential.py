"""Runs a program and its optimized form on the same inputs, and compares all that they leave."""

import ml_dtypes
import numpy as np
import torch
from torch.utils import _pytree

from opt_fuse.runtime.checking.compare import Guarantee, compare


def to_numpy(tensor):
    name = str(tensor.dtype).removeprefix("torch.")
    bits = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize]
    return (
        tensor.detach()
        .cpu()
        .view(bits)
        .numpy()
        .view(getattr(ml_dtypes, name, None) or np.dtype(name.replace("float4_e2m1fn_x2", "u1")))
    )


def copies(tensors):
    """Copies that share memory with each other as the originals do."""
    storages = {}
    copied = []
    for tensor in tensors:
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in storages:
            storages[storage.data_ptr()] = storage.clone()
        layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        copied.append(tensor.new_empty(0).set_(storages[storage.data_ptr()], *layout))
    return copied


def outputs(function, arguments):
    """The results, and the whole memory of each argument, so that a stray write shows too."""
    arguments = copies(arguments)
    results = filter(torch.is_tensor, _pytree.tree_leaves(function(*arguments)))
    memories = [tensor.new_empty(0).set_(tensor.untyped_storage()) for tensor in arguments]
    return {
        (kind, position): to_numpy(tensor)
        for kind, tensors in (("result", results), ("argument", memories))
        for position, tensor in enumerate(tensors)
    }


def mismatches(expected, actual, guarantees):
    """Every output that breaks its guarantee. One without a guarantee must keep its bits."""
    promised = {(guarantee.kind, guarantee.position): guarantee for guarantee in guarantees}
    assert expected.keys() == actual.keys(), "the programs have different outputs"
    found = (
        compare(expected[key], actual[key], promised.get(key, Guarantee(*key))) for key in expected
    )
    return [mismatch for mismatch in found if mismatch]


def refusals(program):
    """The remarks that say why a launch was not raised, or why two were not merged."""
    return [
        remark
        for remark in program.remarks
        if remark.kind == "missed" and remark.pass_name.startswith(("raise-", "fuse-"))
    ]
