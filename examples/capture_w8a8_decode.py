"""Write w8a8_decode.mlir: the unfused w8a8 chain for one token, with 4096 x 4096 weights.

Run it with no arguments. It needs no GPU.
"""

import sys
from pathlib import Path

import torch

import opt_fuse
from opt_fuse.kernels import w8a8

M, N, K = 1, 4096, 4096


def program_text() -> str:
    x = torch.empty(M, K, dtype=torch.bfloat16, device="meta")
    w = torch.empty(N, K, dtype=torch.int8, device="meta")
    w_scale = torch.empty(N, dtype=torch.float32, device="meta")
    program = opt_fuse.capture(w8a8.linear, x, w, w_scale, target="h100")
    # Remarks should point into the checkout, wherever it is.
    return str(program).replace(w8a8.__file__, "kernels/w8a8.py")


if __name__ == "__main__":
    path = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).with_name("w8a8_decode.mlir")
    path.write_text(program_text())
