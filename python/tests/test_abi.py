"""The package's copies of what multipeer.h declares, compared by the C compiler."""

import ctypes
import importlib.metadata
import re
import subprocess
from pathlib import Path

import multipeer
from multipeer import _abi, _errors

STRUCTS = {
    "mp_place": _abi.Place,
    "mp_piece": _abi.Piece,
    "mp_message": _abi.Message,
    "mp_incoming": _abi.Incoming,
    "mp_routing": _abi.Routing,
    "mp_config": _abi.Config,
    "mp_source": _abi.Source,
    "mp_launch_config": _abi.LaunchConfig,
    "mp_communicator_options": _abi.CommunicatorOptions,
    "mp_counts": _abi.Counts,
    "mp_expert_options": _abi.ExpertOptions,
    "mp_expert_tokens": _abi.Tokens,
    "mp_expert_sums": _abi.Sums,
}
RESULTS = {
    "MP_BAD_ARGUMENT": multipeer.BadArgumentError,
    "MP_CLOSED": multipeer.ClosedError,
    "MP_FAULT": multipeer.FaultError,
    "MP_COMMUNICATOR_FAULT": multipeer.CommunicatorError,
    "MP_DEADLINE": multipeer.DeadlineError,
    "MP_NOT_SUPPORTED": multipeer.NotSupportedError,
    "MP_NO_LAUNCHER": multipeer.NoLauncherError,
    "MP_NOT_RESIDENT": multipeer.NotResidentError,
    "MP_FORKED": multipeer.ForkedError,
}


def claims():
    for name, struct in STRUCTS.items():
        yield f"sizeof({name}) == {ctypes.sizeof(struct)}"
        for field, kind in struct._fields_:
            yield f"offsetof({name}, {field}) == {getattr(struct, field).offset}"
            yield f"sizeof((({name}*)0)->{field}) == {ctypes.sizeof(kind)}"
    for names in (_abi.TYPES, _abi.OPS, _abi.COMPARES):
        yield from (f"MP_{name.upper()} == {value}" for value, name in enumerate(names))
    yield from (f"MP_PARAM_{name.upper()} == {value}" for value, name in enumerate(_abi.PARAMS))
    yield from (f"MP_INCOMING_{n.upper()} == {value}" for value, n in enumerate(_abi.INCOMING))
    for name in ("RANGES_ON_DEVICE", "LENIENT", "MAX_RANGES"):
        yield f"MP_{name} == {getattr(_abi, name)}"
    for name in ("BF16", "FP8", "CAST_TO_FP8"):
        yield f"MP_TOKENS_{name} == {getattr(_abi.Tokens, name)}"
    yield f"MP_RETURN_ERROR == {_abi.ON_FAILURE.index('raise')}"
    yield f"MP_END_PROCESS == {_abi.ON_FAILURE.index('exit')}"
    for name in ("NO_TIMEOUT", "HANDLE_BYTES", "WINDOW_BYTES", "COMMUNICATOR_BYTES"):
        yield f"MP_{name} == {getattr(_abi, name)}"
    yield f"sizeof(mp_unique_id) == {_abi.UNIQUE_ID_BYTES}"
    value_of = {kind: value for value, kind in _errors.BY_RESULT.items()}
    yield from (f"{name} == {value_of[kind]}" for name, kind in RESULTS.items())


def test_structs_and_constants_match_the_header():
    lines = ["#include <multipeer.h>", *(f'_Static_assert({c}, "{c}");' for c in claims())]
    command = ["cc", "-fsyntax-only", "-I", multipeer.include_dir(), "-x", "c", "-"]
    subprocess.run(command, input="\n".join(lines), text=True, check=True)


def test_version_is_that_of_the_header_and_the_wheel():
    header = Path(multipeer.include_dir(), "multipeer.h").read_text()
    version = ".".join(re.findall(r"#define MP_VERSION_[A-Z]+ (\d+)", header))
    assert multipeer.__version__ == version == importlib.metadata.version("multipeer")


def test_statuses_match_the_header():
    header = Path(multipeer.include_dir(), "multipeer.h").read_text()
    named = {name: int(value) for name, value in re.findall(r"MP_STATUS_(\w+) = (\d+)", header)}
    assert named == {status.name: status.value for status in multipeer.Status}


def test_every_function_is_read_from_the_header_and_exported():
    header = "".join(path.read_text() for path in Path(multipeer.include_dir()).glob("*.h"))
    read = {name for name, _, _ in _abi.prototypes(header)}
    assert read == set(re.findall(r"\b(mp_\w+)\(", header))
    command = ["nm", "-D", "--defined-only", "--just-symbols", multipeer.library_path()]
    exported = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    for_python = {"mp_python_capsule", "mp_python_collective", "mp_python_tensor_collective"}
    assert {name for name in exported if "ncclNet" not in name} == read | for_python
