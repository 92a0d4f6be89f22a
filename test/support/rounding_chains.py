"""Kernels that round, clamp and convert in any order, with what torch makes of the same steps.

A step is a tuple: an op's short name, then its constants or its result type.
"""

import numpy as np
import torch

from opt_fuse.dialects_ext.numerics.formats import FORMATS

_LIMITS = {
    "maxnumf": torch.fmax,
    "minnumf": torch.fmin,
    "maximumf": torch.maximum,
    "minimumf": torch.minimum,
    "maxsi": torch.maximum,
    "minsi": torch.minimum,
}


def torch_type(name):
    return getattr(torch, FORMATS[name].torch_name)


def chain_text(source, steps, block=1024):
    """A kernel `@chain(x, out)` that takes `block` lanes a program, and the type of `out`."""
    lines, type_ = [], source

    def tile(element):
        return f"tensor<{block}x{element}>"

    def constant(number):
        literal = int(number) if type_[0] == "i" else f"{float(number):.17e}"
        lines.append(f"%c{len(lines)} = arith.constant dense<{literal}> : {tile(type_)}")
        return f"%c{len(lines) - 1}"

    for position, (name, *given) in enumerate(steps):
        value, here = f"%v{position}", tile(type_)
        if name == "round":
            op = f"math.roundeven {value} : {here}"
        elif name == "llrint":
            call, type_ = (
                '{libname = "", libpath = "", pure = true, symbol = "__nv_llrintf"}',
                "i64",
            )
            op = f"tt.extern_elementwise {value} {call} : ({here}) -> {tile(type_)}"
        elif name in _LIMITS:
            op = f"arith.{name} {value}, {constant(*given)} : {here}"
        elif name == "clamp":
            limits = ", ".join(map(constant, given[:2]))
            op = f"tt.clampf {value}, {limits}, propagateNan = {given[2]} : {here}"
        elif name == "nan":
            lines.append(f"%nan{position} = arith.cmpf uno, {value}, {value} : {here}")
            op = f"arith.select %nan{position}, {constant(*given)}, {value} : {tile('i1')}, {here}"
        else:
            (type_,) = given
            op = f"arith.{name} {value} : {here} to {tile(type_)}"
        lines.append(f"%v{position + 1} = {op}")

    def pointers(name, element):
        pointer = f"!tt.ptr<{element}>"
        return f"""%{name}s = tt.splat %{name} : {pointer} -> {tile(pointer)}
  %{name}.at = tt.addptr %{name}s, %lanes : {tile(pointer)}, {tile("i32")}"""

    body = "\n  ".join(lines)
    aligned = "{tt.divisibility = 16 : i32}"
    arguments = f"%x: !tt.ptr<{source}> {aligned}, %out: !tt.ptr<{type_}> {aligned}"
    text = f"""tt.func public @chain({arguments}) {{
  %program = tt.get_program_id x : i32
  %block = arith.constant {block} : i32
  %start = arith.muli %program, %block : i32
  %starts = tt.splat %start : i32 -> {tile("i32")}
  %range = tt.make_range {{start = 0 : i32, end = {block} : i32}} : {tile("i32")}
  %lanes = arith.addi %starts, %range : {tile("i32")}
  {pointers("x", source)}
  {pointers("out", type_)}
  %v0 = tt.load %x.at : {tile(f"!tt.ptr<{source}>")}
  {body}
  tt.store %out.at, %v{len(steps)} : {tile(f"!tt.ptr<{type_}>")}
  tt.return
}}"""
    return text, type_


def chain_oracle(x, steps):
    """Conversions saturate, with NaN giving 0, and a clamp turns NaN into its lower limit."""
    x = torch.where(x.isnan(), torch.nan, x)
    for name, *given in steps:
        if name == "round":
            x = x.round()
        elif name == "llrint":
            x = x.round().long()
        elif name in _LIMITS:
            x = _LIMITS[name](x, x.new_tensor(given))
        elif name == "clamp":
            x = (x.where(~x.isnan(), given[0]) if given[2] == "none" else x).clamp(*given[:2])
        elif name == "nan":
            x = x.where(~x.isnan(), given[0])
        elif name.startswith("fpto"):
            size = 2 ** min(FORMATS[given[0]].bits, 52)
            low = 0 if name == "fptoui" else -size // 2
            x = x.double().nan_to_num(0).clamp(low, low + size - 1).long().to(torch_type(*given))
        else:
            x = x.to(torch_type(*given))
    return x


def hard_inputs(source):
    """Every 16-bit number. For wider types, the ties of bf16 and of integers, and beside them."""
    every = torch.from_numpy(np.arange(1 << 16, dtype=np.uint16))
    if FORMATS[source].bits == 16:
        return every.view(torch_type(source))
    halves = torch.arange(-1024, 1024) / 2
    bf16_ties = (torch.arange(0x3E00, 0x4400, dtype=torch.int32) << 16 | 0x8000).view(torch.float32)
    ties = torch.cat([halves, halves * 4099, bf16_ties, -bf16_ties]).to(torch_type(source))
    beside = [ties.nextafter(ties * factor) for factor in (0, 2)]
    return torch.cat([ties, *beside, every[::16].view(torch.bfloat16).to(ties.dtype)])


def as_numpy(tensor):
    return tensor.contiguous().view(torch.uint8).numpy()
