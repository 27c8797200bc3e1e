"""The arrays of a collective, reduced to the numbers that its call needs."""

import sys
from typing import Any, NamedTuple

from ._dlpack import Span, dtype_name
from ._errors import BadArgumentError
from ._memory import Memory


class Operand(NamedTuple):
    ptr: int
    nbytes: int
    dtype: str
    itemsize: int
    span: Span | None
    """None for a tensor on its current stream, which need not keep it."""
    array: object


ABSENT = Operand(0, 0, "", 1, None, None)
_TORCH_TYPES: dict[object, tuple[str, int]] = {}


def _of_plain_tensor(tensor: Any, gpu: int | None) -> Operand | None:
    """Reads an ordinary PyTorch tensor on that device in about a microsecond, or returns None."""
    torch = sys.modules.get("torch")
    if not torch or type(tensor) is not torch.Tensor or tensor.layout is not torch.strided:
        return None
    if not (tensor.is_cpu if gpu is None else tensor.is_cuda and tensor.get_device() == gpu):
        return None
    if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
        return None
    known = _TORCH_TYPES.get(tensor.dtype)
    if not known:
        known = _TORCH_TYPES[tensor.dtype] = dtype_name(tensor.dtype), tensor.element_size()
    dtype, size = known
    ptr, nbytes, offset = tensor.data_ptr(), tensor.nbytes, tensor.storage_offset() * size
    if ptr in (0, offset) or offset + nbytes > tensor.untyped_storage().nbytes():
        return None
    return tuple.__new__(Operand, (ptr, nbytes, dtype, size, None, tensor))


def operand(memory: Memory, role: str, array: Any, stream: object) -> Operand:
    """Checks an array. The role "dst" is written."""
    # PyTorch reuses a tensor's memory in the order of its current stream.
    if stream is None and (plain := _of_plain_tensor(array, memory.gpu)):
        return plain
    span = memory.output(role, array) if role == "dst" else memory.input(role, array)
    return Operand(span.ptr, span.nbytes, span.dtype, span.itemsize, span, array)


def need_like(role: str, given: Operand, other: Operand, nbytes: int) -> None:
    """Requires the other's type, and that size."""
    if given.dtype != other.dtype:
        raise BadArgumentError(f"{role} holds {given.dtype}: give {other.dtype}")
    if given.nbytes != nbytes:
        raise BadArgumentError(f"{role} has {given.nbytes} bytes, and the call needs {nbytes}")
