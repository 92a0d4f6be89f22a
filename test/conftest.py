"""What every test shares: the source tree on the path, private caches, and the `slow` marker."""

import importlib.util
import os
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent

# Tests run side by side, one to a core.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# A user gets a remark and the original launch. A test must not pass that way.
os.environ["OPT_FUSE_RAISE_INTERNAL_ERRORS"] = "1"

_paths = [str(ROOT / "test" / "support")]
if importlib.util.find_spec("opt_fuse") is None:
    _paths.append(str(ROOT / "src"))
# `python -m pytest` adds the checkout, whose `kernels` transformers would take for its own.
sys.path[:] = _paths + [each for each in sys.path if Path(each).resolve() != ROOT]
os.environ["PYTHONPATH"] = os.pathsep.join([*_paths, *filter(None, [os.getenv("PYTHONPATH")])])


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the long sweeps")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--slow") or "slow" in config.getoption("markexpr"):
        return
    for item in items:
        if item.get_closest_marker("slow"):
            item.add_marker(pytest.mark.skip(reason="a long sweep: pass --slow"))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep the tests out of the user's own cache and tuning store."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPT_FUSE_CACHE_DIR", str(tmp_path_factory.mktemp("opt-fuse-cache")))
        yield


@pytest.fixture(scope="session")
def root():
    """The top of the source tree."""
    return ROOT
