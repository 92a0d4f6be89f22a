"""Runs PTX that a test wrote itself, with no compiler in between."""

import numpy as np

from opt_fuse.runtime.emulator import Launch, emulate, read_kernel
from opt_fuse.runtime.emulator.memory import allocate

_MODULE = """
.version 8.7
.target sm_90a
.extern .shared .align 16 .b8 smem[];
.visible .entry snippet(.param .u64 first, .param .u64 second) {{
    .reg .pred %p<9>; .reg .b16 %h<9>; .reg .b32 %r<9>, tid, cta; .reg .b64 %d<9>, in, out;
    ld.param.u64 in, [first]; ld.param.u64 out, [second];
    mov.u32 tid, %tid.x; mov.u32 cta, %ctaid.x;
    {body}
    ret;
}}
"""
_STORE = "mad.lo.u32 %r8, cta, %ntid.x, tid; mad.wide.u32 %d8, %r8, 8, out;"


def run(body, given=(), threads=32, programs=1, settings=None, result="%r0"):
    """Each thread's `result` after the body. `in` points to the bytes of `given`."""
    data = np.asarray(given).tobytes()
    source, target = allocate(len(data), 0), allocate(8 * threads * programs, 0)
    source[:] = np.frombuffer(data, np.uint8)
    if result[1] == "p":
        body, result = f"{body} selp.b32 %r0, 1, 0, {result};", "%r0"
    bits = {"h": 16, "r": 32, "d": 64}[result[1]]
    kernel = read_kernel(_MODULE.format(body=f"{body} {_STORE} st.global.b{bits} [%d8], {result};"))
    parameters = [each.ctypes.data.to_bytes(8, "little") for each in (source, target)]
    emulate(kernel, Launch((programs, 1, 1), threads, 1024, parameters), [source, target], settings)
    return target.view(np.uint64).tolist()
