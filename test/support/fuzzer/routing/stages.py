"""A chain, most of whose stages have indices that are data."""

from fuzzer.chains import Chain
from fuzzer.maps import Value
from fuzzer.routing import moves, products
from fuzzer.source import FLOATS, Program

_MOST_ELEMENTS = 1 << 15


def generate(choices):
    program = Program(choices)
    program.is_checked_in_eager, program.indices = True, []
    return _Routed(program).build()


class _Routed(Chain):
    def compute(self, kind, value):
        program, matrix, choices = self.program, value.matrix, self.choices
        rows, columns = matrix.shape
        is_dot, known = kind in ("dot", "gated"), len(program.indices)
        if rows * columns > _MOST_ELEMENTS or value.zero_points or rows > 131:
            return super().compute(kind, value)
        if is_dot and not choices.chance("unrouted", 6):
            self.dots += 1
            value = products.routed_matmul(program, value, self._place)
        elif not value.scales and matrix.dtype in FLOATS and not choices.chance("plain", 2):
            value = self._moved(matrix)
        else:
            return super().compute(kind, value)
        if program.indices[known:] and choices.chance("ids overwritten", 6):
            program.hazards.append("ids-overwritten")
            self._overwrite(choices.pick_from("ids", program.indices[known:]))
        return value

    def _moved(self, matrix):
        program = self.program
        kinds = ["gather", "gather", "table", "scatter", "scatter", "index", "index_put"]
        if self.dots < 2:
            kinds += ["routed", "routed", *["scaled"] * (not matrix.buffer.reordered)]
        kind = self.choices.pick("move", *kinds)
        if kind in ("routed", "scaled"):
            self.dots += 1
            if kind == "routed":
                return products.routed_matmul(program, Value(matrix), self._place)
            return products.scaled_matmul(program, matrix, self._place)
        if kind in ("gather", "table"):
            move = moves.gather if kind == "gather" else moves.look_up
            return Value(move(program, matrix, self._place))
        move = {"scatter": moves.scatter, "index": moves.torch_gather}.get(kind)
        return Value((move or moves.torch_scatter)(program, matrix))
