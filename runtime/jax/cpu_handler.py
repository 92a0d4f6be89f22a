"""The handler that XLA calls on the CPU. It runs the kernel in the call on the evaluator.

A JAX callback would not do: it cannot be exported, and it cannot see 4-bit integers.
"""

from __future__ import annotations

import ctypes
import functools
import json
from concurrent.futures import ThreadPoolExecutor
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_uint32, c_void_p
from typing import Any

from opt_fuse.dialects_ext.bindings import ir
from opt_fuse.dialects_ext.host import kernels_of
from opt_fuse.dialects_ext.text.reader import parse_module
from opt_fuse.runtime.evaluator import Memory, Pointer, PreparedKernel
from opt_fuse.runtime.host_evaluator import bytes_at
from opt_fuse.runtime.jax.custom_call import EVALUATE_FORMAT
from opt_fuse.support.errors import InvalidProgram


def _struct(**fields: Any) -> Any:
    """A structure of XLA's `c_api.h`, as far as the last field that is needed."""
    header = [("struct_size", c_size_t), ("extension", c_void_p)]
    return type("Structure", (ctypes.Structure,), {"_fields_": header + list(fields.items())})


class _Span(ctypes.Structure):
    _fields_ = (("start", c_void_p), ("length", c_size_t))

    def text(self) -> str:
        return ctypes.string_at(self.start, self.length).decode()


_Version = _struct(major=c_int, minor=c_int)
_ErrorArguments = _struct(message=c_char_p, code=c_int)
_Api = _struct(
    version=_Version,
    internal=c_void_p,
    create_error=ctypes.CFUNCTYPE(c_void_p, POINTER(_ErrorArguments)),
)
_Buffer = _struct(dtype=c_int, data=c_void_p)
_Buffers = _struct(count=c_int64, kinds=c_void_p, items=POINTER(POINTER(_Buffer)))
_Attributes = _struct(
    count=c_int64,
    kinds=POINTER(c_int),
    names=POINTER(POINTER(_Span)),
    items=POINTER(POINTER(_Span)),
)
_CallFrame = _struct(
    api=POINTER(_Api),
    context=c_void_p,
    stage=c_int,
    operands=_Buffers,
    results=_Buffers,
    attributes=_Attributes,
)


class _Metadata(ctypes.Structure):
    _fields_ = (("struct_size", c_size_t), ("version", _Version), ("traits", c_uint32))


class _Extension(ctypes.Structure):
    _fields_ = (
        *(("struct_size", c_size_t), ("kind", c_int), ("next", c_void_p)),
        ("metadata", POINTER(_Metadata)),
    )


_FFI_VERSION = (0, 3)
_METADATA_EXTENSION, _STRING_ATTRIBUTE, _INTERNAL_ERROR = 1, 4, 13

# XLA's threads flush subnormals to zero, and an MLIR context serves one thread at a time.
_worker = ThreadPoolExecutor(1, "opt-fuse-evaluator")


def start_handler() -> Any:
    """The handler. Call this outside XLA: a thread inherits its creator's floating-point mode."""
    _worker.submit(lambda: None).result()
    return _handle


@ctypes.CFUNCTYPE(c_void_p, POINTER(_CallFrame))  # type: ignore[untyped-decorator]
def _handle(pointer: Any) -> Any:
    frame = pointer.contents
    if frame.extension:
        extension = _Extension.from_address(frame.extension)
        if extension.kind == _METADATA_EXTENSION:
            metadata = extension.metadata.contents
            metadata.version = _Version(ctypes.sizeof(_Version), None, *_FFI_VERSION)
            metadata.traits = 0
            return None
    try:
        _worker.submit(_evaluate, frame).result()
    except BaseException as error:  # Nothing may unwind into XLA.
        message = f"opt-fuse: {type(error).__name__}: {error}".encode(errors="replace")
        arguments = _ErrorArguments(ctypes.sizeof(_ErrorArguments), None, message, _INTERNAL_ERROR)
        return frame.api.contents.create_error(arguments)
    return None


def _evaluate(frame: Any) -> None:
    attributes = frame.attributes
    texts = {
        attributes.names[n].contents.text(): attributes.items[n].contents.text()
        for n in range(attributes.count)
        if attributes.kinds[n] == _STRING_ATTRIBUTE
    }
    call = json.loads(texts["call"])
    if call["version"] != EVALUATE_FORMAT:
        raise InvalidProgram(f"the call has format {call['version']}; export the function again")
    addresses = [
        buffers.items[n].contents.data
        for buffers in (frame.operands, frame.results)
        for n in range(buffers.count)
    ]
    memories = [
        Memory(bytes_at(address, size), written=defined)
        for address, size, defined in zip(addresses, call["bytes"], call["defined"], strict=True)
    ]
    arguments = [
        value if buffer < 0 else Pointer(memories[buffer], value)
        for buffer, value in zip(call["buffers"], call["values"], strict=True)
    ]
    module, kernel = _prepared(texts["kernel"], call["name"], call.get("target", ""))
    with module.context:
        kernel.launch(call["grid"], arguments)


@functools.lru_cache(maxsize=256)
def _prepared(text: str, name: str, target: str) -> tuple[ir.Module, PreparedKernel]:
    module = parse_module(text, trusted=True)
    with module.context:
        return module, PreparedKernel(kernels_of(module)[name], target)
