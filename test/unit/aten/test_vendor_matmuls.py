"""A torch matmul stays with the vendor's library unless a merge clearly wins."""

import pytest
import torch

import opt_fuse
from layer_kernels import meta
from opt_fuse.targets.cost.library import at_its_best, in_library, streaming_floor
from opt_fuse.targets.cost.prediction import Prediction
from opt_fuse.targets.cost.problems import plain_matmul
from opt_fuse.targets.cost.ranking import best_tile
from opt_fuse.targets.gpus import gpu_named

pytestmark = pytest.mark.filterwarnings("error::opt_fuse.FallbackWarning")
BF16, SIZE = {"name": "bfloat16"}, 4096


def scaled(x, w, scale):
    return torch._scaled_mm(x, w.T, scale.T[: len(x)], scale, out_dtype=torch.bfloat16)


PRODUCTS = {
    "mm": ("bfloat16", lambda x, w, scale: x @ w.T),
    "addmm": ("bfloat16", lambda x, w, scale: torch.addmm(w[0], x, w.T)),
    "bmm": ("bfloat16", lambda x, w, scale: torch.bmm(x[None], w.T[None])[0]),
    "_int_mm": ("int8", lambda x, w, scale: torch._int_mm(x, w.T)),
    "_scaled_mm": (None, scaled),
}


def activated(name, m, target):
    kind, product = PRODUCTS[name]
    kind = kind or gpu_named(target).arch.fp8_formats[0]
    arguments = meta(m, SIZE, name=kind), meta(SIZE, SIZE, name=kind), meta(1, SIZE, name="float32")

    def function(x, w, scale):
        return torch.relu(product(x, w, scale) * scale).bfloat16()

    return opt_fuse.capture(function, *arguments, target=target)


@pytest.mark.parametrize("target", ["h100", "mi300x"])
@pytest.mark.parametrize("name", PRODUCTS)
def test_with_many_rows_it_stays_and_a_remark_says_why(name, target):
    program = activated(name, 4096, target).optimize()
    assert (program.operator_count, program.launch_count) == (1, 1)
    assert f"aten.{name}." in str(program)
    (remark,) = (each for each in program.remarks if each.name == "vendor-matmul")
    assert "predicted" in remark.message and "always" in remark.remedy


@pytest.mark.parametrize("name", ["mm", "_scaled_mm"])
def test_with_one_row_it_merges(name):
    program = activated(name, 1, "h100").optimize()
    assert (program.operator_count, program.launch_count) == (0, 1)


def test_the_remedy_works():
    program = activated("mm", 4096, "h100").optimize("always")
    assert (program.operator_count, program.launch_count) == (0, 1)


@pytest.mark.parametrize(
    ("target", "m", "measured"),
    [("h100", 256, 20.53), ("h100", 512, 25.97), ("b200", 256, 13.19), ("b200", 512, 17.35)],
)
def test_its_price_is_near_the_measured_time(target, m, measured):
    """The times are XLA's, for N = K = 4096. All are too short to have set the lead."""
    gpu = gpu_named(target)
    problem = at_its_best(plain_matmul(m, SIZE, SIZE, "bfloat16", "bfloat16", "NN"))
    emitted = Prediction(best_tile(problem, gpu)[1], streaming_floor(problem, gpu))
    assert in_library(problem, emitted, gpu).microseconds == pytest.approx(measured, rel=0.2)
    assert emitted.microseconds > 1.2 * measured


def test_a_map_joins_its_producer_rather_than_a_k_loop():
    def function(x, gain, w):
        scale = torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True))
        return ((x * scale).bfloat16() * gain) @ w.bfloat16().T

    arguments = meta(64, SIZE, **BF16), meta(SIZE, **BF16), meta(1024, SIZE, name="int8")
    program = opt_fuse.capture(function, *arguments, target="h100").optimize()
    norm, product = (launch.kernel_name for launch in program.host.launches)
    assert "mul" in norm and "mul" not in product
