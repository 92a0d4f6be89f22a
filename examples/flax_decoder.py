"""A Flax decoder at Llama 3 8B's sizes, with scanned layers and a KV cache, quantized by Qwix.

    python examples/flax_decoder.py
    python examples/flax_decoder.py --format nf4 --tokens 16

It counts the kernels of a layer at those sizes, with no weights, and then runs a small copy.
"""

import argparse
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import qwix
from flax import linen as nn

import opt_fuse.jax

FORMATS = {
    "int8": {"weight_qtype": "int8", "act_qtype": "int8"},
    "fp8": {"weight_qtype": "float8_e4m3fn", "act_qtype": "float8_e4m3fn"},
    "w4a16": {"weight_qtype": "int4", "tile_size": 128},
    "nf4": {"weight_qtype": "nf4", "tile_size": 64},
    "mxfp4": {"weight_qtype": "mxfp4", "act_qtype": "mxfp4", "tile_size": 32},
}
TYPES = {"dtype": jnp.bfloat16, "param_dtype": jnp.bfloat16}


@dataclass(frozen=True)
class Sizes:
    layers: int = 32
    width: int = 4096
    hidden: int = 14336
    heads: int = 32
    kv_heads: int = 8
    context: int = 2048


SMALL = Sizes(layers=2, width=128, hidden=256, heads=4, kv_heads=2, context=32)


def rotated(x, positions):
    half = x.shape[-1] // 2
    angles = positions[:, None, None] * 500_000.0 ** (-jnp.arange(half) / half)
    (low, high), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([low * cos - high * sin, high * cos + low * sin], -1).astype(x.dtype)


class Block(nn.Module):
    sizes: Sizes

    @nn.compact
    def __call__(self, x, cache, start):
        sizes, positions = self.sizes, start + jnp.arange(len(x))
        head = sizes.width // sizes.heads

        def dense(name, features, x):
            return nn.Dense(features, use_bias=False, name=name, **TYPES)(x)

        normed = nn.RMSNorm(**TYPES)(x)
        q, k, v = (
            dense(name, count * head, normed).reshape(len(x), count, head)
            for name, count in zip(
                "qkv", (sizes.heads, sizes.kv_heads, sizes.kv_heads), strict=True
            )
        )
        cache = [
            jax.lax.dynamic_update_slice_in_dim(old, new, start, 0)
            for old, new in zip(cache, (rotated(k, positions), v), strict=True)
        ]
        is_seen = jnp.arange(sizes.context) <= positions[:, None]
        attended = jax.nn.dot_product_attention(rotated(q, positions), *cache, mask=is_seen[None])
        x += dense("o", sizes.width, attended.reshape(x.shape))
        normed = nn.RMSNorm(**TYPES)(x)
        hidden = nn.silu(dense("gate", sizes.hidden, normed)) * dense("up", sizes.hidden, normed)
        return x + dense("down", sizes.width, hidden), cache


class Decoder(nn.Module):
    sizes: Sizes

    @nn.compact
    def __call__(self, x, cache, start):
        stacked = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
        layers = nn.scan(Block, in_axes=(0, nn.broadcast), length=self.sizes.layers, **stacked)
        return layers(self.sizes, name="layers")(x, cache, start)


def decoder(format, sizes):
    rule = qwix.QuantizationRule(module_path=".*/(q|k|v|o|gate|up|down)", **FORMATS[format])
    return qwix.quantize_model(Decoder(sizes), qwix.PtqProvider([rule]))


def arguments(model, tokens):
    """The parameters, the tokens' embeddings, the cache, and where in it they go."""
    sizes, key = model.sizes, jax.random.key(0)
    shape = sizes.layers, sizes.context, sizes.kv_heads, sizes.width // sizes.heads
    cache = [jnp.zeros(shape, jnp.bfloat16)] * 2
    inputs = jax.random.normal(key, (tokens, sizes.width), jnp.bfloat16), cache, jnp.int32(0)
    return model.init(key, *inputs), *inputs


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--format", choices=FORMATS, default="int8")
    parser.add_argument("--tokens", type=int, default=1)
    options = parser.parse_args()

    model = decoder(options.format, Sizes())
    shapes = jax.eval_shape(lambda: arguments(model, options.tokens))
    program = opt_fuse.jax.fuse(model.apply).program(*shapes)
    print(f"{options.format}, M = {options.tokens}: {program.launch_count} launches in a layer")

    model = decoder(options.format, SMALL)
    parameters, *inputs = arguments(model, min(options.tokens, SMALL.context))
    expected = model.apply(parameters, *inputs)[0].astype(jnp.float32)
    result = opt_fuse.jax.fuse(model.apply)(opt_fuse.jax.k_minor(parameters), *inputs)[0]
    difference = jnp.abs(result - expected).max() / jnp.abs(expected).max()
    print(f"in a small copy, fused and unfused differ by {difference:.2%} of the largest")


if __name__ == "__main__":
    main()
