"""The types of multipeer.h. Those of its functions are read from the header itself."""

import ctypes
import numbers
import operator
import re
from collections.abc import Iterator
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any

from ._errors import BadArgumentError

NO_TIMEOUT = -1
ANY_STREAM = 0
RANGES_ON_DEVICE, LENIENT, MAX_RANGES = 1, 2, 100_000
UNIQUE_ID_BYTES = 128
TOKEN_BYTES = 32
HANDLE_BYTES, WINDOW_BYTES, COMMUNICATOR_BYTES = 96, 64, 192

# The names of each enum's values, in order.
TYPES = (
    *("float32", "float16", "bfloat16", "int32", "int64", "float64"),
    *("int8", "uint8", "uint32", "uint64", "float8_e4m3fn", "float8_e5m2"),
)
OPS = ("sum", "min", "max", "prod", "avg", "band", "bor", "bxor")
ON_FAILURE = ("raise", "exit")
PARAMS = ("unknown", "integer", "pointer", "float", "other", "signed", "unsigned", "bool")
COMPARES = ("ge", "le", "gt", "lt", "eq", "ne")
INCOMING = ("wait", "consume", "recv")


class Collective:
    """The numbers of mp_python_collective."""

    ALL_REDUCE, REDUCE_SCATTER, REDUCE = range(3)
    ALL_GATHER, ALL_TO_ALL, BROADCAST, GATHER, SCATTER = range(3, 8)


def enum(what: str, names: tuple[str, ...], name: str) -> int:
    if name not in names:
        raise BadArgumentError(f"there is no {what} {name!r}: use one of {', '.join(names)}")
    return names.index(name)


def exact(integer: Any, value: int) -> Any:
    """Converts to an integer type of ctypes, and refuses a value that ctypes would truncate."""
    converted = integer(operator.index(value))
    if converted.value != value:
        raise BadArgumentError(f"the number {value} is out of range")
    return converted


class Place(ctypes.Structure):
    _fields_ = [("window", c_uint64), ("offset", c_size_t)]


class Piece(ctypes.Structure):
    _fields_ = [("offset", c_size_t), ("bytes", c_size_t)]


class Message(ctypes.Structure):
    _fields_ = [("peer", c_int), ("buffer", c_void_p), ("bytes", c_size_t)]


class Incoming(ctypes.Structure):
    _fields_ = [
        *((f, c_int) for f in ("kind", "peer", "slot", "compare")),
        ("value", c_uint64),
        ("channel", c_int),
        ("channels", c_int),
        ("dst", c_void_p),
        ("bytes", c_size_t),
    ]


class Routing(ctypes.Structure):
    _fields_ = [(f, c_uint32) for f in ("status", "sent", "received", "assignments", "needed")]


class SizedStruct(ctypes.Structure):
    """A struct that starts with its size."""

    _fields_ = [("struct_size", c_size_t)]

    def __init__(self, **values: Any) -> None:
        super().__init__(struct_size=ctypes.sizeof(self), **values)
        for name, value in values.items():
            if isinstance(value, numbers.Integral) and (getattr(self, name) or 0) != value:
                raise BadArgumentError(f"{name} is out of range: {value}")


class Config(SizedStruct):
    _fields_ = [
        ("device_kind", c_char_p),
        ("gpu", c_char_p),
        ("transport", c_char_p),
        ("timeout_ns", c_int64),
        ("wait_timeout_ns", c_int64),
        ("staging_bytes", c_size_t),
        ("channels", c_int),
        ("signals", c_int),
        ("barriers", c_int),
        ("queue_mapped", c_int),
        ("peers", ctypes.POINTER(c_int)),
        ("peer_count", c_int),
        ("spare_peers", c_int),
        ("on_failure", c_int64),
    ]


class Source(SizedStruct):
    _fields_ = [
        ("text", c_char_p),
        ("name", c_char_p),
        ("headers", c_char_p),
        ("defines", ctypes.POINTER(c_char_p)),
    ]


class LaunchConfig(SizedStruct):
    _fields_ = [
        ("grid", c_int * 3),
        ("block", c_int * 3),
        ("shared_memory", c_int),
        ("resident", c_int),
    ]


class CommunicatorOptions(SizedStruct):
    _fields_ = [
        ("blocks", c_int64),
        ("name", c_char_p),
        *((f, c_int64) for f in ("channels", "signals", "barriers", "staging_bytes", "fail_alone")),
        ("switch_sums", c_int64),
        ("overlapping_messages", c_int64),
    ]


class Counts(SizedStruct):
    _fields_ = [
        ("send", c_void_p),
        ("received", c_void_p),
        ("element_bytes", c_size_t),
        ("capacity", c_size_t),
        ("status", c_void_p),
        ("input_bytes", c_size_t),
    ]


class ExpertOptions(SizedStruct):
    _fields_ = [
        *((f, c_size_t) for f in ("experts", "top_k", "hidden", "tokens", "capacity")),
        *((f, c_size_t) for f in ("grouped", "alignment", "batches", "blocks")),
    ]


class Tokens(SizedStruct):
    BF16, FP8, CAST_TO_FP8 = range(3)
    _fields_ = [
        ("rows", c_void_p),
        ("count", c_size_t),
        *((f, c_void_p) for f in ("scales", "ids", "weights", "handle")),
        *((f, c_int) for f in ("format", "routed", "send_only", "reserved")),
    ]


class Sums(SizedStruct):
    _fields_ = [
        ("rows", c_void_p),
        ("count", c_size_t),
        *((f, c_void_p) for f in ("handle", "weights")),
        *((f, c_int) for f in ("unweighted", "send_only")),
    ]


# An object is a struct of one uint64_t, which amd64 and arm64 pass as they do that number.
_OBJECTS = "context root bootstrap transport team window stream module kernel communicator experts"
_BY_NAME: dict[str, Any] = {
    "void": None,
    "const char*": c_char_p,
    "int64_t": c_int64,
    "double": ctypes.c_double,
    "mp_place": Place,
    "mp_completion": c_uint64,
    "mp_all_gather_fn": c_void_p,
    **dict.fromkeys(("int", "mp_result", "mp_type", "mp_op", "mp_compare"), c_int),
    **dict.fromkeys(("uint64_t", "size_t", "uintptr_t"), c_uint64),
    **{f"mp_{name}": c_uint64 for name in _OBJECTS.split()},
}


def ctype(name: str) -> Any:
    return c_void_p if name.endswith("*") and name not in _BY_NAME else _BY_NAME[name]


def prototypes(header: str) -> Iterator[tuple[str, str, list[str]]]:
    """Yields the name, result type and parameter types of each function."""
    for result, name, listed in re.findall(r"^(\w[\w *]*) (mp_\w+)\(([^)]*)\);", header, re.M):
        parameters = [] if listed == "void" else listed.split(",")
        yield name, result, [" ".join(parameter.split()[:-1]) for parameter in parameters]
