"""The common importer with no front end. docs/adding-a-front-end.md runs a whole layer on it."""

import re
from pathlib import Path

import numpy as np
import pytest

import opt_fuse
from opt_fuse.dialects_ext.bindings import ir, new_context
from opt_fuse.passes.importing import common
from opt_fuse.passes.importing.common.graph import Graph
from opt_fuse.passes.importing.common.host_builder import HostBuilder
from opt_fuse.passes.importing.common.maps import Map
from opt_fuse.passes.importing.common.primitives import Literal, Slice
from opt_fuse.passes.remarks import Report
from opt_fuse.targets.gpus import gpu_named

X = np.float32([1, -2, 3, -4])


def imported(function):
    """`function(apply, x)` gives the one result. Every tensor has the type of X."""
    with new_context(), ir.Location.unknown():
        type_ = ir.Type.parse("tensor<4xf32>")
        graph, module = Graph([type_]), ir.Module.create()
        graph.results = [function(lambda op, *xs: graph.apply(op, xs, type_), *graph.arguments)]
        HostBuilder(graph, gpu_named("h100"), Report()).build(module)
    return opt_fuse.Program(module)


def test_a_repeated_node_is_computed_once():
    program = imported(lambda f, x: f(Map("add"), f(Map("abs"), x), f(Map("abs"), x)))
    assert str(program).count("math.absf") == 1
    assert program.optimize().run(X).tolist() == [2, 4, 6, 8]


def test_a_literal_and_a_reversing_slice():
    literal, reverse = Literal(np.float32([1, 10, 100, 1000]).tobytes()), Slice((3,), (-1,))
    program = imported(lambda f, x: f(Map("mul"), f(literal), f(reverse, x)))
    assert program.optimize().run(X).tolist() == [-4, 30, -200, 1000]


def test_what_is_not_imported_is_an_error_unless_the_front_end_keeps_it():
    with pytest.raises(opt_fuse.InvalidProgram, match="cannot import 'map': it has no counterpart"):
        imported(lambda f, x: f(Map("zeta"), x))


def test_it_names_no_front_end():
    files = list(Path(common.__file__).parent.glob("*.py"))
    assert files
    assert not [each for each in files if re.search("hlo|xla|jax|aten\\b", each.read_text(), re.I)]
