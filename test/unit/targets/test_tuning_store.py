import json
import signal
import subprocess
import sys

import pytest

from layer_kernels import capture_matmul
from opt_fuse import OptFuseError, Tile
from opt_fuse.dialects_ext.builder import attribute
from opt_fuse.passes.framework import HostPass, Pass
from opt_fuse.passes.pipeline import run_pipeline
from opt_fuse.targets.gpus import GPUS
from opt_fuse.targets.store import Key, Store, Verdict

VERDICT = Verdict(True, Tile(16, 64, 128, 4, 3, split_k=2, descriptor_loads=True), 9.5)
KEY = Key.of("abc", 1000)


def test_a_verdict_holds_for_one_gpu_release_and_bucket(tmp_path):
    store = Store(GPUS["h100"], tmp_path, "3.7.1")
    assert (store.get(KEY), store.stamp()) == (None, "")
    store.put(KEY, VERDICT)
    assert store.stamp()
    assert Store(GPUS["h100"], tmp_path, "3.7.1").get(Key.of("abc", 1024)) == VERDICT
    assert store.get(Key.of("abc", 1025)) is None
    assert store.get(Key.of("abd", 1000)) is None
    assert Store(GPUS["h200"], tmp_path, "3.7.1").get(KEY) is None
    assert Store(GPUS["h100"], tmp_path, "3.8.0").get(KEY) is None


def test_the_stamp_sees_a_verdict_that_is_overwritten_in_place(tmp_path):
    store = Store(GPUS["h100"], tmp_path)
    store.put(KEY, VERDICT)
    path, before = store.path(KEY), store.stamp()
    assert store.stamp() == before
    path.write_text(path.read_text().replace('"emit": true', '"emit": false'))
    assert store.stamp() != before


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:20],
        lambda text: "[]",
        lambda text: json.dumps(json.loads(text) | {"version": 2}),
        lambda text: text.replace('"block_m": 16', '"block_m": 17'),
        lambda text: json.dumps(json.loads(text) | {"tile": 3}),
    ],
)
def test_a_damaged_verdict_is_ignored_with_a_warning(tmp_path, damage):
    store = Store(GPUS["h100"], tmp_path)
    store.put(KEY, VERDICT)
    store.path(KEY).write_text(damage(store.path(KEY).read_text()))
    with pytest.warns(UserWarning, match="ignoring the tuning result"):
        assert store.get(KEY) is None


def test_a_store_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OptFuseError, match="cannot make the tuning store .*file"):
        Store(GPUS["h100"], tmp_path / "file").put(KEY, VERDICT)


WRITER = """
import itertools, pathlib, sys
from opt_fuse.targets.gpus import GPUS
from opt_fuse.targets.store import Key, Store, Verdict
store = Store(GPUS["h100"], pathlib.Path(sys.argv[1]), "3.7.1")
for count in itertools.count():
    store.put(Key("shared", 1), Verdict(True, None, count))
    store.put(Key(sys.argv[2], count % 8), Verdict(False, None, count))
    if count == 8:
        print(flush=True)
"""


@pytest.mark.filterwarnings("error")
def test_concurrent_writers_that_are_killed_lose_nothing(tmp_path):
    store, names = Store(GPUS["h100"], tmp_path, "3.7.1"), ["first", "second", "third"]
    writers = [
        subprocess.Popen([sys.executable, "-c", WRITER, tmp_path, name], stdout=subprocess.PIPE)
        for name in names
    ]
    try:
        for writer in writers:
            assert writer.stdout.readline()
        assert all(store.get(Key("shared", 1)).emit for _ in range(500))
    finally:
        for writer in writers:
            writer.kill()
            writer.communicate()
    assert [writer.returncode for writer in writers] == [-signal.SIGKILL] * 3
    assert store.get(Key("shared", 1)).emit
    assert not any(store.get(Key(name, bucket)).emit for name in names for bucket in range(8))


def test_a_pass_sees_the_verdicts_of_the_target_that_the_module_has_now(tmp_path, monkeypatch):
    monkeypatch.setenv("OPT_FUSE_TUNING_DIR", str(tmp_path))
    Store(GPUS["h100"]).put(KEY, VERDICT)
    seen = []

    class Ask(HostPass):
        def run(self, host, report):
            seen.append(report.context.verdict(KEY))

    class ToAmd(Pass):
        def apply(self, module, report):
            module.operation.attributes["fuse.target"] = attribute("mi300x")

    passes = [Ask(), ToAmd(), Ask()]
    for each in passes:
        object.__setattr__(each, "name", "unregistered")
    run_pipeline(capture_matmul(16, 16, 64, "int8", "int8", "h100").module, passes)
    assert seen == [VERDICT, None]
