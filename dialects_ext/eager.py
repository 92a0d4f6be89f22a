"""What a program's torch operators compute beyond what their arguments say."""

from __future__ import annotations

from dataclasses import asdict, dataclass

from opt_fuse.dialects_ext.bindings import ir, source_line
from opt_fuse.dialects_ext.builder import attribute, get_attribute
from opt_fuse.support.errors import InvalidProgram

EAGER = "fuse.eager"
_FLOATS = ("bf16", "f16", "f32", "f64")


@dataclass(frozen=True)
class Eager:
    """The torch that a program was captured from. A module holds it as `fuse.eager`."""

    device: str
    """`cpu` or `gpu`. Their kernels round some operators differently."""
    default_type: str = "f32"
    """What an integer becomes where an operator needs a float."""
    saturates_fp8: bool = False
    """Whether a cast to float8_e4m3fn gives 448 on overflow. Earlier releases give NaN."""
    tf32: bool = False
    """Whether a matmul may round f32 operands to tf32."""
    coarse_products: tuple[str, ...] = ()
    """The types whose matmuls another setting allows a lower precision."""
    deterministic: bool = False
    """Whether torch is told to use deterministic algorithms, as for indices that collide."""

    @property
    def on_gpu(self) -> bool:
        return self.device == "gpu"

    def put_on(self, module: ir.Module) -> None:
        module.operation.attributes[EAGER] = attribute(asdict(self))

    @staticmethod
    def of(module: ir.Module) -> Eager | None:
        """None for a module that does not say."""
        if (fields := get_attribute(module.operation, EAGER)) is None:
            return None
        try:
            eager = Eager(**fields | {"coarse_products": tuple(fields.get("coarse_products", ()))})
            types = (eager.default_type, *eager.coarse_products)
            if eager.device in ("cpu", "gpu") and all(name in _FLOATS for name in types):
                return eager
        except (TypeError, AttributeError):
            pass
        raise InvalidProgram(
            f'\'{EAGER}\' needs a device of "cpu" or "gpu". It may also have default_type, '
            "saturates_fp8, tf32, coarse_products and deterministic, and its types are floats",
            source_line(module.operation.location),
        )
