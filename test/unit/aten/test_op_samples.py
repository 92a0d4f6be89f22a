"""Each imported operator against torch itself, on torch's own samples."""

from collections import Counter

import pytest
import torch

from op_samples import NAMES, outcomes

pytestmark = pytest.mark.filterwarnings("ignore")


def statuses(*args, **options):
    found = list(outcomes(*args, **options))
    wrong = [f"{label}: {each.detail}" for label, each in found if each.status == "wrong"]
    assert not wrong, "\n".join(wrong)
    return Counter(each.status for _, each in found)


@pytest.mark.parametrize(
    ("name", "dtype", "status"),
    [
        ("mul", torch.bfloat16, "exact"),
        ("cat", torch.int8, "exact"),
        ("amax", torch.float16, "exact"),
        ("nn.functional.layer_norm", torch.bfloat16, "bounded"),
        ("addmm", torch.float32, "bounded"),
    ],
    ids=str,
)
def test_a_few_samples(name, dtype, status):
    assert statuses(name, dtype, most=4)[status] >= 3


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_all_samples(name):
    counts = statuses(name, torch.float32, most=40, references=True)
    for dtype in (torch.bfloat16, torch.float16, torch.int8, torch.int64, torch.bool):
        counts += statuses(name, dtype, most=None if dtype is torch.bfloat16 else 8)
    print(dict(counts))
    assert counts["exact"] + counts["bounded"], counts
