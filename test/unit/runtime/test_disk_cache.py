"""The disk cache gives what the pipeline would, whatever has happened to its files."""

import json
import subprocess
import sys

import pytest
import torch

import opt_fuse
from launch_kernels import chain, integers
from opt_fuse import Program
from opt_fuse.runtime import disk_cache
from opt_fuse.runtime.disk_cache import cache_key, optimize_cached
from opt_fuse.targets.gpus import gpu_named
from opt_fuse.targets.store import Store

X, Y = integers(40), integers(40, seed=1)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("OPT_FUSE_CACHE_DIR", str(tmp_path))
    return tmp_path / "programs"


def test_a_hit_is_the_same_program_with_its_remarks(folder, monkeypatch):
    program = opt_fuse.capture(chain, X, Y)
    first = optimize_cached(program, fusion="always")
    monkeypatch.delattr(Program, "optimize")
    second = optimize_cached(program, fusion="always")
    assert (str(second), second.remarks) == (str(first), first.remarks) and first.remarks


def test_the_key_covers_all_that_matters(folder, monkeypatch):
    program = opt_fuse.capture(chain, X, Y, target="h100")
    keys = [
        cache_key(program, fusion="auto"),
        cache_key(program, fusion="always"),
        cache_key(program, fusion="auto", inline_asm=False),
        cache_key(opt_fuse.capture(chain, X, Y, 3, target="h100"), fusion="auto"),
        cache_key(opt_fuse.capture(chain, X, Y, target="h200"), fusion="auto"),
    ]
    assert cache_key(opt_fuse.capture(chain, Y, X, target="h100"), fusion="auto") == keys[0]
    Store(gpu_named("h100")).folder.mkdir(parents=True)
    keys.append(cache_key(program, fusion="auto"))
    monkeypatch.setattr(disk_cache, "compiler_digest", lambda: "another compiler")
    keys.append(cache_key(program, fusion="auto"))
    assert len(set(keys)) == len(keys)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: b"\xff" + data,
        lambda data: b"[1]",
        lambda data: data.replace(b"arith.subi", b"arith.addi"),
        lambda data: json.dumps(json.loads(data) | {"version": 0}).encode(),
    ],
)
def test_a_damaged_entry_is_rebuilt(folder, damage):
    opt_fuse.fuse(chain, strict=True)(X, Y)
    (entry,) = folder.iterdir()
    sound = entry.read_bytes()
    entry.write_bytes(damage(sound))
    assert entry.read_bytes() != sound
    assert torch.equal(opt_fuse.fuse(chain, strict=True)(X, Y), X * 2 - Y)
    assert entry.read_bytes() == sound


def test_a_cache_that_cannot_be_written_is_only_slower(folder):
    folder.write_text("a file where the folder should be")
    assert torch.equal(opt_fuse.fuse(chain, strict=True)(X, Y), X * 2 - Y)


def test_old_entries_go(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "MOST_ENTRIES", 4)
    for factor in range(2, 9):
        optimize_cached(opt_fuse.capture(chain, X, Y, factor), fusion="never")
    assert len(list(folder.iterdir())) == 4


def test_two_processes_on_one_cache(folder):
    script = """
import sys, opt_fuse
from launch_kernels import chain, integers
function = opt_fuse.fuse(chain, fusion="always", strict=True)
print(flush=True), input()
for n in range(33, 41):
    x, y = integers(n), integers(n, seed=1)
    assert (function(x, y) == x * 2 - y).all()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        subprocess.Popen([sys.executable, "-c", script], **pipes) as first,
        subprocess.Popen([sys.executable, "-c", script], **pipes) as second,
    ):
        for process in (first, second):
            process.stdout.readline()
        for process in (first, second):
            process.stdin.write(b"\n")
            process.stdin.flush()
    assert (first.returncode, second.returncode) == (0, 0)
    assert [json.loads(each.read_text())["version"] for each in folder.iterdir()] == [1] * 8
