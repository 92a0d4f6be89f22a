"""However a function reaches a value, and however that changes, the next call sees the new one.

Each way gives `get()`, which the decorated function calls, and `put(value)`.
"""

import abc
import collections
import contextvars
import dataclasses
import enum
import fractions
import functools
import io
import itertools
import logging
import operator
import os
import queue
import random
import sys
import threading
import types
import warnings
import weakref

import numpy as np
import pytest
import torch

import opt_fuse
from launch_kernels import integers, scale

WAYS = {}
VALUE = 0
X = integers(8)


def way(make):
    WAYS[make.__name__.replace("_", " ")] = make
    return make


def item_of(name, make, key=0):
    def made():
        box = make()
        return (lambda: box[key]), functools.partial(operator.setitem, box, key)

    WAYS[f"an item of {name}"] = made


def attribute_of(name, make, get=lambda box: box.value):
    def made():
        box = make()
        return (lambda: get(box)), functools.partial(setattr, box, "value")

    WAYS[f"an attribute of {name}"] = made


class Plain:
    value = 0

    def method(self):
        return self.value

    @property
    def computed(self):
        return self.value

    def __len__(self):
        return self.value

    def __call__(self):
        return self.value

    def __getitem__(self, key):
        return self.value

    def __iter__(self):
        yield self.value

    def __enter__(self):
        return self.value

    def __exit__(self, *error):
        pass


class Slotted:
    __slots__ = ("value",)


@dataclasses.dataclass
class Record:
    value: int = 0


class Table(dict):
    pass


class Row(list):
    pass


class Forwarding:
    def __getattr__(self, name):
        return self.__dict__["value"]


class Descriptor:
    def __get__(self, instance, owner):
        return instance.value


class Described:
    through = Descriptor()


def in_context(box):
    with box as value:
        return value


item_of("a list", lambda: [0])
item_of("a dict", dict, "key")
item_of("an OrderedDict", collections.OrderedDict, "key")
item_of("a defaultdict", lambda: collections.defaultdict(int), "key")
item_of("a Counter", collections.Counter, "key")
item_of("a UserDict", collections.UserDict, "key")
item_of("a UserList", lambda: collections.UserList([0]))
item_of("a ChainMap", collections.ChainMap, "key")
item_of("a deque", lambda: collections.deque([0]))
item_of("a bytearray", lambda: bytearray(1))
item_of("a dict with a tuple for a key", dict, (1, "key"))
item_of("a dict with an object for a key", dict, Plain())
attribute_of("an object", Plain)
attribute_of("a class", lambda: type("Fresh", (), {}))
attribute_of("a class with a metaclass", lambda: abc.ABCMeta("Fresh", (), {}))
attribute_of("an object with slots", Slotted)
attribute_of("a dataclass", Record)
attribute_of("a namespace", types.SimpleNamespace)
attribute_of("a Python module", lambda: types.ModuleType("settings"))
attribute_of("a function", lambda: lambda: None)
attribute_of("an empty dict", Table)
attribute_of("a dict", lambda: Table(key=1))
attribute_of("a list", Row)
attribute_of("a tensor", lambda: torch.zeros(1))
attribute_of("a Parameter", lambda: torch.nn.Parameter(torch.zeros(1), requires_grad=False))
attribute_of("a torch module", torch.nn.Module)
attribute_of("one of torch's own layers", torch.nn.Identity)
attribute_of("a thread's locals", threading.local)
attribute_of("an object, by a method", Plain, lambda box: box.method())
attribute_of("an object, by a property", Plain, lambda box: box.computed)
attribute_of("an object, by len", Plain, len)
attribute_of("an object, by calling it", Plain, lambda box: box())
attribute_of("an object, by indexing it", Plain, lambda box: box[0])
attribute_of("an object, by iterating it", Plain, lambda box: next(iter(box)))
attribute_of("an object, by entering it", Plain, in_context)
attribute_of("an object, by vars", Plain, lambda box: vars(box)["value"])
attribute_of("an object, by a computed name", Plain, lambda box: getattr(box, "val" + "ue".lower()))
attribute_of("an object, by attrgetter", Plain, operator.attrgetter("value"))
attribute_of("an object, by formatting", Plain, lambda box: int(f"{box.value}"))
attribute_of("an object, by __getattr__", Forwarding, lambda box: box.anything)
attribute_of("an object, by a descriptor", Described, lambda box: box.through)


@way
def a_global():
    return (lambda: VALUE), functools.partial(operator.setitem, globals(), "VALUE")


@way
def a_closure_variable():
    value = 0

    def put(new):
        nonlocal value
        value = new

    return (lambda: value), put


@way
def a_default_argument():
    def get(value=0):
        return value

    return get, lambda value: setattr(get, "__defaults__", (value,))


@way
def a_keyword_default():
    def get(*, value=0):
        return value

    return get, lambda value: get.__kwdefaults__.update(value=value)


@way
def the_code_of_a_function():
    def get():
        return 0

    return get, lambda value: setattr(get, "__code__", eval(f"lambda: {value}").__code__)


@way
def a_method_that_is_replaced():
    kind = type("Fresh", (), {})
    box = kind()
    return (lambda: box.get()), lambda value: setattr(kind, "get", lambda self: value)


@way
def a_method_that_an_instance_shadows():
    box = type("Fresh", (), {"get": lambda self: 2})()
    return (lambda: box.get()), lambda value: value == 2 or setattr(box, "get", lambda: value)


@way
def an_attribute_that_appears():
    box = torch.nn.Module()

    def put(value):
        vars(box).pop("value", None) if value == 2 else setattr(box, "value", value)

    return (lambda: box.value if hasattr(box, "value") else 2), put


@way
def a_buffer_that_appears():
    box = torch.nn.Module()

    def put(value):
        if value != 2:
            box.register_buffer("bias", torch.zeros(value))

    return (lambda: len(box.bias) if hasattr(box, "bias") else 2), put


@way
def a_key_that_appears():
    box = {}
    return (lambda: box.get("key", 2)), lambda value: value == 2 or box.update(key=value)


@way
def the_class_of_an_object():
    box = Plain()

    def put(value):
        box.__class__ = type("Fresh", (Plain,), {"value": value})

    return (lambda: box.value), put


@way
def the_length_of_a_list():
    box = []
    return (lambda: len(box)), lambda value: operator.setitem(box, slice(None), [None] * value)


@way
def the_members_of_a_set():
    box = set()
    return (lambda: sum(n for n in range(9) if n in box)), lambda n: (box.clear(), box.add(n))


@way
def the_order_of_a_dict():
    box = collections.OrderedDict.fromkeys(range(9))
    return (lambda: next(iter(box))), lambda value: box.move_to_end(value, last=False)


@way
def a_named_tuple_that_is_replaced():
    box, kind = Plain(), collections.namedtuple("Pair", "first second")
    return (lambda: box.value.second), lambda value: setattr(box, "value", kind(0, value))


@way
def a_member_of_an_enum():
    box, kind = Plain(), enum.Enum("Kind", {f"is_{n}": n for n in range(9)})
    return (lambda: box.value.value), lambda value: setattr(box, "value", kind(value))


@way
def a_fraction():
    box = Plain()
    return (lambda: int(box.value)), lambda n: setattr(box, "value", fractions.Fraction(n))


@way
def the_arguments_of_a_partial():
    get = functools.partial(lambda value: value, value=0)
    return get, lambda value: get.keywords.update(value=value)


@way
def a_weak_reference():
    box = Plain()
    reference = weakref.ref(box)
    return (lambda: reference().value), lambda value: setattr(box, "value", value)


@way
def a_numpy_array():
    box = np.zeros(1, np.int64)
    return (lambda: int(box[0])), box.fill


@way
def the_shape_of_a_tensor_whose_data_is_replaced():
    box = torch.nn.Linear(1, 1).requires_grad_(False)
    return (lambda: len(box.bias)), lambda value: setattr(box.bias, "data", torch.zeros(value))


@way
def the_modules_of_a_list():
    box = torch.nn.ModuleList()

    def put(value):
        del box[:]
        box.extend(torch.nn.Identity() for _ in range(value))

    return (lambda: sum(1 for _ in box)), put


@way
def a_forward_hook():
    box, handles = torch.nn.Identity(), []

    def put(value):
        for handle in handles:
            handle.remove()
        if value != 2:
            handles.append(box.register_forward_hook(lambda module, given, output: value))

    return (lambda: box(2)), put


@way
def a_forward_pre_hook():
    box = torch.nn.Identity()

    def put(value):
        box._forward_pre_hooks.clear()
        if value != 2:
            box.register_forward_pre_hook(lambda module, given: (value,))

    return (lambda: box(2)), put


@way
def a_forward_that_is_replaced():
    box = torch.nn.Identity()
    return (lambda: box(2)), lambda value: value == 2 or setattr(box, "forward", lambda _: value)


@way
def a_context_variable():
    box = contextvars.ContextVar("value")
    return (lambda: box.get()), box.set


@way
def an_environment_variable():
    return (lambda: int(os.environ["OPT_FUSE_TEST"])), lambda n: os.environ.update(
        OPT_FUSE_TEST=str(n)
    )


@way
def a_module_that_is_imported_inside():
    def get():
        import opt_fuse_test_settings

        return opt_fuse_test_settings.value

    module = sys.modules["opt_fuse_test_settings"] = types.ModuleType("opt_fuse_test_settings")
    return get, functools.partial(setattr, module, "value")


@way
def a_file():
    box = io.StringIO()
    return (lambda: int(box.getvalue())), lambda value: (box.seek(0), box.write(str(value)))


@way
def a_queue():
    box = queue.Queue()
    return box.get, box.put


@way
def a_list_that_is_drained():
    box = []
    return (lambda: box.pop()), box.append


@way
def a_generator():
    box = Plain()
    values = (box.value for _ in itertools.count())
    return (lambda: next(values)), functools.partial(setattr, box, "value")


@way
def the_level_of_a_logger():
    box = logging.Logger("settings")
    return (lambda: box.getEffectiveLevel()), box.setLevel


@way
def a_random_number():
    def put(value):
        random.seed(next(n for n in range(99) if random.Random(n).randint(0, 8) == value))

    return (lambda: random.randint(0, 8)), put


@way
def a_cache_that_is_cleared():
    box = Plain()
    get = functools.cache(lambda: box.value)
    return get, lambda value: (setattr(box, "value", value), get.cache_clear())


@way
def a_cached_property():
    box = type("Fresh", (), {"cached": functools.cached_property(lambda self: self.value)})()
    return (lambda: box.cached), lambda value: (vars(box).clear(), setattr(box, "value", value))


@way
def a_setting_of_torch():
    def get():
        return 2 + torch.is_grad_enabled()

    return get, lambda value: torch.set_grad_enabled(value == 3)


@way
def the_body_of_a_custom_operator():
    box = Plain()

    @torch.library.custom_op("state_test::sized", mutates_args=())
    def sized(x: torch.Tensor) -> torch.Tensor:
        return scale(x, box.value)

    sized.register_fake(torch.empty_like)
    return sized, functools.partial(setattr, box, "value")


def follows(name, wrap, multiply=scale):
    get, put = WAYS[name]()
    function = wrap(get if "operator" in name else lambda x: multiply(x, get()))
    with warnings.catch_warnings(action="ignore"), torch.enable_grad():
        return all((put(value), torch.equal(function(X), X * value))[1] for value in (2, 2, 3, 3))


@pytest.mark.parametrize("name", WAYS)
def test_the_next_call_sees_the_new_value(name):
    assert follows(name, opt_fuse.fuse)


HOLES = {
    "a forward hook",
    "a forward pre hook",
    "an attribute of an empty dict",
    "the order of a dict",
}
"""Those of `torch.compile` itself, which docs/replay.md lists."""


@pytest.mark.slow
@pytest.mark.parametrize("name", WAYS)
def test_the_backend_has_only_the_holes_of_torch_compile(name):
    from opt_fuse.runtime.torch.backend import backend

    torch.compiler.reset()
    with opt_fuse.evaluate_launches():
        is_right = follows(name, functools.partial(torch.compile, backend=backend))
    if not is_right:
        torch.compiler.reset()
        assert not follows(name, functools.partial(torch.compile, backend="eager"), operator.mul)
        assert name in HOLES


def test_there_are_enough_ways():
    assert len(WAYS) >= 50
