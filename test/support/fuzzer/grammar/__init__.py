"""Programs written from the grammar of Triton, with no idea of what a layer is.

Every program is well defined: no two of its programs race, each access is in bounds, no undefined
value is made, and each float sum is exact in any order. So every output must keep every bit.
"""

from fuzzer.grammar.chains import generate

__all__ = ["generate"]
