"""Links the functions of calls.cu into a Triton kernel.

Triton links LLVM's IR, and only clang could make that from CUDA C++. So the library here is IR that
holds the functions' PTX as the module's assembly, and a wrapper for each that makes the call.
"""

import functools
import hashlib
import re
from pathlib import Path
from typing import Any

import triton
import triton.language as tl
from triton.runtime.cache import get_cache_manager

from .._errors import NotSupportedError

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
    # Triton's key for a kernel covers its libraries, but not what `call` adds.
    text += f"; {hashlib.sha256(Path(__file__).read_bytes()).hexdigest()}\n"
    cache = get_cache_manager(hashlib.sha256(text.encode()).hexdigest())
    path: str = cache.get_file("multipeer.ll") or cache.put(text, "multipeer.ll", binary=False)
    return path


def _compile(source: Any, *, options: dict[str, Any], **rest: Any) -> Any:
    """Refuses a kernel in which the threads that make a call are not those of one whole block."""
    if options["num_ctas"] != 1:  # each block would make the call
        raise NotSupportedError(f"{source.name} makes multipeer's calls, so give it num_ctas=1")
    compiled = triton.compile(source, options=options, **rest)
    if compiled.metadata.num_warps != options["num_warps"]:  # a call would wait for the others
        raise NotSupportedError(
            f"{source.name} makes multipeer's calls, so none of its loops may have warp_specialize"
        )
    return compiled


def linked(kernel: Any) -> Any:
    """Decorates a kernel that makes these calls. It goes right above `triton.jit`."""
    if not isinstance(kernel, triton.JITFunction):
        raise TypeError("put multipeer's linked right above triton.jit")

    def first_use() -> Any:
        caches = kernel.create_binder()  # which sets kernel.compile
        kernel.compile = _compile
        return caches

    def libraries(arguments: dict[str, Any]) -> dict[str, str]:
        return dict(arguments.get("extern_libs") or {}, multipeer=library())

    kernel.device_caches.default_factory = first_use
    return triton.heuristics({"extern_libs": libraries})(kernel)


def _with_tma(instruction: str, semantic: Any) -> None:
    """Adds an instruction on those GPUs whose copy engine serves tensor descriptors."""
    if int(semantic.builder.options.arch.removeprefix("sm")) >= 90:
        code = f"{instruction}; mov.u32 $0, 0;"
        tl.inline_asm_elementwise(code, "=r", [], tl.int32, False, 1, _semantic=semantic)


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
    # Triton waits only until a descriptor's store has read its source, so a signal could pass it.
    _with_tma("cp.async.bulk.wait_group 0", _semantic)
    ok = tl.core.extern_elementwise("", "", words, symbols, is_pure=False, _semantic=_semantic)
    # Triton would else pipeline a loop around the call, and start its loads ahead of their waits.
    _semantic.debug_barrier()
    _with_tma("fence.proxy.async.global", _semantic)  # the call's own order leaves out that engine
    return _semantic.cast(ok, tl.int1)
