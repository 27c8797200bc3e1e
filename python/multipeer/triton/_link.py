"""Links the functions of calls.cu into a Triton kernel.

Triton links LLVM's IR, and only clang could make that from CUDA C++. So the library here is IR that
holds the functions' PTX as the module's assembly, and a wrapper for each that makes the call.
"""

import functools
import hashlib
import re
from pathlib import Path
from typing import Any

import triton.language as tl
from triton.runtime.cache import get_cache_manager

_PTX = Path(__file__).with_name("ptx") / "calls.sm_80.ptx"
_HEAD = re.compile(r"^(//|\.version|\.target|\.address_size).*\n", re.MULTILINE)
_FUNCTION = re.compile(r"\.func \([^)]*\) mp_triton_(\w+)\(([^)]*)\)")


def _wrapper(name: str, count: int) -> str:
    values = ", ".join(f"i64 %a{i}" for i in range(count))
    call = f"call.uni ($0), mp_triton_{name}, ({', '.join(f'${i + 1}' for i in range(count))});"
    uses = "=r" + ",l" * count + ",~{memory}"
    return (
        f"define i32 @multipeer_{name}({values}) alwaysinline convergent {{\n"
        f'  %ok = call i32 asm sideeffect "{call}", "{uses}"({values}) convergent\n'
        "  ret i32 %ok\n}\n"
    )


@functools.cache
def library() -> str:
    """Returns the path of the library, which lies in Triton's cache."""
    ptx = _HEAD.sub("", _PTX.read_text())
    lines = (line.replace('"', r"\22") for line in ptx.splitlines())
    text = "".join(f'module asm "{line}"\n' for line in lines)
    for name, parameters in dict(_FUNCTION.findall(ptx)).items():
        text += _wrapper(name, parameters.count(".param"))
    cache = get_cache_manager(hashlib.sha256(text.encode()).hexdigest())
    path: str = cache.get_file("multipeer.ll") or cache.put(text, "multipeer.ll", binary=False)
    return path


@tl.core.builtin
def call(name: Any, *args: Any, _semantic: Any = None) -> Any:
    """In a kernel, `call("put", ...)` calls mp_triton_put, and tells whether that succeeded."""
    words = [_semantic.to_tensor(arg) for arg in args]
    if any(word.type.is_block() for word in words):
        raise TypeError(f"multipeer's {name.value} takes scalars, since a whole program calls it")
    if any(word.dtype.is_floating() for word in words):
        raise TypeError(f"multipeer's {name.value} takes integers and pointers, but got a float")
    if words[0].dtype != tl.pointer_type(tl.int64):
        raise TypeError(f"the first argument of multipeer's {name.value} must be handle(team)")
    words = [_semantic.cast(word, tl.int64) for word in words]
    symbols = {(tl.int64,) * len(words): (f"multipeer_{name.value}", tl.int32)}
    ok = tl.core.extern_elementwise("", "", words, symbols, is_pure=False, _semantic=_semantic)
    # Triton would else pipeline a loop around the call, and start its loads ahead of their waits.
    _semantic.debug_barrier()
    return _semantic.cast(ok, tl.int1)
