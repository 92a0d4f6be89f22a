"""Functions to reduce and to scan with. Each is associative and commutative, by proof or by trial
of every input, since Triton does not say in which order it combines."""

import functools
import itertools
import operator
import re

from fuzzer.grammar.arithmetic import FLOAT_MAXIMA, some_number
from fuzzer.grammar.types import BOOL, integer
from fuzzer.grammar.writer import literal

_BOOLEAN_OPS = {
    **{"&": operator.and_, "|": operator.or_, "^": operator.xor, "==": operator.eq},
    **{"!=": operator.ne, "<": operator.lt, ">": operator.gt, "<=": operator.le},
    **{">=": operator.ge, "+": operator.xor, "*": operator.and_},
}
_INTEGER_FORMS = (
    *("{0} + {1}", "{0} * {1}", "{0} & {1}", "{0} | {1}", "{0} ^ {1}"),
    *("tl.maximum({0}, {1})", "tl.minimum({0}, {1})"),
)
_RESPELLED = ("~({0} ^ {1})", "{0} + {1} + {0} * {1}", "{0} - (-{1})", "({0} | {1}) - ({0} & {1})")
_ORDERS = ("<", ">", "<=", ">=")


@functools.cache
def _boolean_functions():
    """For each lawful truth table, all the short ways to write it."""
    pairs = list(itertools.product((False, True), repeat=2))
    leaves = {"a": [a for a, _ in pairs], "b": [b for _, b in pairs]}
    leaves |= {f"~{name}": [not x for x in table] for name, table in leaves.items()}

    def combined(lefts, rights):
        return {
            f"({left} {symbol} {right})": list(map(function, lefts[left], rights[right]))
            for left, right in itertools.product(lefts, rights)
            for symbol, function in _BOOLEAN_OPS.items()
        }

    simple = combined(leaves, leaves)
    selects = {
        f"tl.where({mask}, {x}, {y})": [
            p if m else q for m, p, q in zip(table, leaves[x], leaves[y], strict=True)
        ]
        for mask, table in (leaves | simple).items()
        for x, y in itertools.permutations(leaves, 2)
    }
    families = []
    for spellings in (simple, selects, combined(simple, leaves)):
        by_table = {}
        for text, table in spellings.items():
            if len(set(table)) > 1 and _is_lawful(dict(zip(pairs, table, strict=True))):
                by_table.setdefault(tuple(table), []).append(text)
        families += by_table.values()
    return families


def _is_lawful(table):
    return all(
        table[a, b] == table[b, a] and table[table[a, b], c] == table[a, table[b, c]]
        for a, b, c in itertools.product((False, True), repeat=3)
    )


def _bijection(writer, type):
    """Templates for a one-to-one function on a type, and for its inverse."""
    with writer.program.node("key"):
        number = literal(some_number(writer, type), type)
        return writer.pick(
            "bijection",
            ("(~{0})", "(~{0})"),
            ("(-{0})", "(-{0})"),
            (f"({{0}} ^ {number})", f"({{0}} ^ {number})"),
            (f"({{0}} + {number})", f"({{0}} - {number})"),
            (f"{{0}}.to({integer(type.bits, not type.is_signed)})", f"{{0}}.to({type})"),
        )


def choice_by_order(writer, key="{0}"):
    """A template that compares `{0}` and `{1}` by a key, and selects one of them."""
    left, right = (
        key.format(side) for side in writer.pick("compared", ("{0}", "{1}"), ("{1}", "{0}"))
    )
    test = f"({left} {writer.pick('order', *_ORDERS)} {right})"
    test = writer.pick("test", test, test, test, f"~{test}", f"{test} | ({{0}} == {{1}})")
    return f"tl.where({test}, {writer.pick('selected', '{0}, {1}', '{1}, {0}')})"


def integer_combiner(writer, type):
    """A template with `{0}` and `{1}`."""
    if type == BOOL:
        family = writer.pick("function", *_boolean_functions())
        spelling = writer.program.choices.pick_from("spelling", family)
        return re.sub(r"\b[ab]\b", lambda name: f"{{{'ab'.index(name[0])}}}", spelling)
    form = writer.pick(
        "form", *["plain"] * 12, *["select"] * 8, "keyed", "conjugate", "offset", "respelled"
    )
    if form in ("select", "keyed"):
        return choice_by_order(writer, _bijection(writer, type)[0] if form == "keyed" else "{0}")
    plain = writer.pick("plain", *(_RESPELLED if form == "respelled" else _INTEGER_FORMS))
    if form == "conjugate":
        there, back = _bijection(writer, type)
        return back.format("(" + plain.format(there.format("{0}"), there.format("{1}")) + ")")
    if form == "offset":
        return plain.format(f"({plain})", literal(some_number(writer, type), type))
    return plain


def float_combiner(writer, type):
    """A template for a maximum or a minimum, and whether it is lawful on NaN too."""
    order = writer.pick("order", *_ORDERS)
    return writer.pick(
        "form",
        *((f"{each}.to({type})", True) for each in FLOAT_MAXIMA),
        (f"tl.where(({{0}} {order} {{1}}) | ({{0}} != {{0}}), {{0}}, {{1}})", True),
        (f"tl.where(({{0}} {order} {{1}}) | ({{1}} != {{1}}), {{0}}, {{1}})", True),
        (f"tl.maximum(tl.abs({{0}}), tl.abs({{1}})).to({type})", True),
        *[(choice_by_order(writer), False)] * 2,
    )
