"""Torch's own samples of its operators, from its `OpInfo`s, as cases for `against_eager`."""

import functools
import itertools

import torch
from torch.utils import _pytree

from eager_oracle import against_eager

# By the names in the database, which are those of the Python functions that reach our operators.
_NAMES = """
    __radd__ __rdiv__ __rmatmul__ __rmul__ __rsub__ abs
    acos acosh add addcdiv addcmul addmm all amax amin aminmax any arange asin asinh atan atanh
    baddbmm bfloat16 bitwise_and bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift
    bitwise_xor bmm bool byte cat ceil char clamp clamp_max clamp_min clone constant_pad_nd
    contiguous cos div double einsum eq erf exp exp2 expm1 fill flip float floor floor_divide fmod
    full full_like ge gt half hstack int isfinite isinf isnan le linalg.vector_norm log log1p log2
    log_softmax logical_and logical_not logical_or logical_xor long lt masked_fill matmul max
    maximum mean min minimum mm mul mv nan_to_num native_layer_norm ne neg
    nn.functional.elu nn.functional.gelu nn.functional.hardsigmoid nn.functional.hardswish
    nn.functional.hardtanh nn.functional.layer_norm nn.functional.leaky_relu nn.functional.linear
    nn.functional.mish nn.functional.normalize nn.functional.relu
    nn.functional.relu6 nn.functional.rms_norm nn.functional.silu nn.functional.softplus pow
    reciprocal remainder repeat roll round rsqrt rsub scalar_tensor sgn short sigmoid sign
    sin softmax sqrt square stack std sub sum tan tanh tile to torch.ops.aten._safe_softmax.default
    tril triu true_divide trunc var where
    __getitem__ gather index_copy index_put index_select nn.functional.embedding scatter
"""
NAMES = _NAMES.split()
_BY_A_NUMBER = ("floor_divide", "fmod", "remainder")
"""Their samples divide by tensors, which stays with torch."""
_TO_INTEGERS = ("byte", "char", "short", "int", "long")
"""Their extreme samples convert NaN and infinity, which the contract leaves unspecified."""
_LARGEST = 20_000
"""Elements in a sample. The evaluator is slow, and larger ones have no other layout."""


@functools.cache
def infos(name):
    from torch.testing._internal.common_methods_invocations import op_db

    return [info for info in op_db if info.name == name]


def outcomes(name, dtype, most=None, references=False):
    """Each sample in each form, with what came of it.

    `references` adds the samples with extreme values, odd layouts and mixed types.
    """
    for info in infos(name):
        if dtype not in info.supported_dtypes("cpu"):
            continue
        torch.manual_seed(0)
        source = (
            info.reference_inputs if references and name not in _TO_INTEGERS else info.sample_inputs
        )
        for sample in itertools.islice(source("cpu", dtype, requires_grad=False), most):
            for form, function, tensors in _forms(info, sample):
                yield (
                    f"{info.full_name} {form} {sample.summary()}",
                    against_eager(function, tensors),
                )


def _forms(info, sample):
    """The plain call, and its forms in place and with `out=`, as functions of tensors alone."""
    leaves, nesting = _pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs))
    tensors = list(filter(torch.is_tensor, leaves))
    if any(each.numel() > _LARGEST or each.is_complex() or each.is_sparse for each in tensors):
        return

    def call(variant, *given, **more):
        given = iter(given)
        filled = [next(given) if torch.is_tensor(each) else each for each in leaves]
        args, kwargs = _pytree.tree_unflatten(filled, nesting)
        return variant(*args, **kwargs, **more)

    yield "plain", functools.partial(call, info.op), tensors
    if info.name in _BY_A_NUMBER:
        yield "by a number", lambda x: info.op(x, 7), [sample.input]
    if info.inplace_variant and not sample.broadcasts_input:
        yield "in place", functools.partial(call, info.inplace_variant), tensors
    # The CPU's `gelu` leaves an `out` with gaps unwritten.
    if info.supports_out and info.name != "nn.functional.gelu":
        try:
            result = call(info.op, *(each.clone() for each in tensors))
        except (RuntimeError, TypeError, ValueError, IndexError, OverflowError):
            return
        if torch.is_tensor(result):
            out = result.new_zeros((*result.shape, 2))[..., 1]
            yield "out", lambda out, *given: call(info.op, *given, out=out), [out, *tensors]
