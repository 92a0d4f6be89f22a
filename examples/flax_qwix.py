"""A Flax model, quantized by Qwix, as fused kernels. It needs `pip install jax flax qwix`.

With no GPU, the kernels run on the evaluator.
"""

import jax
import numpy as np
import qwix
from flax import nnx
from jax import numpy as jnp

import opt_fuse.jax


class FeedForward(nnx.Module):
    def __init__(self, width: int, hidden: int, rngs: nnx.Rngs) -> None:
        types = {"dtype": jnp.bfloat16, "param_dtype": jnp.bfloat16, "rngs": rngs}
        self.norm = nnx.RMSNorm(width, **types)
        self.up = nnx.Linear(width, hidden, bias_init=nnx.initializers.normal(), **types)
        self.down = nnx.Linear(hidden, width, **types)

    def __call__(self, x: jax.Array) -> jax.Array:
        return x + self.down(nnx.gelu(self.up(self.norm(x))))


def main() -> None:
    x = jnp.asarray(np.random.default_rng(0).standard_normal((2, 2, 256)), jnp.bfloat16)
    w8a8 = qwix.PtqProvider([qwix.QuantizationRule(weight_qtype="int8", act_qtype="int8")])
    model = qwix.quantize_model(FeedForward(256, 512, nnx.Rngs(0)), w8a8, x)
    structure, state = nnx.split(model)

    def apply(state: nnx.State, x: jax.Array) -> jax.Array:
        return nnx.merge(structure, state)(x)

    for fusion in ("never", "auto", "always"):
        fused = opt_fuse.jax.fuse(apply, fusion=fusion)
        print(f"fusion={fusion}: {fused.program(state, x).launch_count} launches")

    result, expected = (np.asarray(y, np.float32) for y in (fused(state, x), model(x)))
    print(fused.program(state, x).guarantees[0])
    print(f"{np.sum(result == expected)} of {result.size} values equal eager Qwix's")
    np.testing.assert_allclose(result, expected, atol=0.05)


if __name__ == "__main__":
    main()
