"""The settings of a transport."""

import ctypes
from collections.abc import Sequence
from typing import Any, Literal, TypedDict

from . import _abi
from ._errors import BadArgumentError
from ._waiting import nanoseconds


class Config(TypedDict, total=False):
    """The fields of Go's transport.Config. All other settings come from MULTIPEER_* variables."""

    device_kind: Literal["auto", "cuda", "host"]
    gpu: int | str
    """An ordinal or a UUID. By default the local rank chooses."""
    transport: Literal["auto", "nvl", "ibgda", "verbs", "tcp"]
    timeout: float
    """Seconds for set-up, and of silence after which a rank is lost."""
    wait_timeout: float
    """Seconds for a wait on a live peer, or math.inf."""
    staging_bytes: int
    channels: int
    signals: int
    barriers: int
    queue_mapped: bool
    peers: Sequence[int]
    spare_peers: int


def int_array(numbers: Sequence[int]) -> "ctypes.Array[ctypes.c_int]":
    return (ctypes.c_int * len(numbers))(*(_abi.exact(ctypes.c_int, n) for n in numbers))


def to_struct(config: Config) -> _abi.Config:
    fields: dict[str, Any] = dict(config)
    if unknown := sorted(fields.keys() - Config.__annotations__.keys()):
        known = ", ".join(Config.__annotations__)
        raise BadArgumentError(f"there is no setting {unknown[0]!r}: use {known}")
    for name in fields.keys() & {"device_kind", "gpu", "transport"}:
        fields[name] = str(fields[name]).encode()
    for name in fields.keys() & {"timeout", "wait_timeout"}:
        fields[f"{name}_ns"] = nanoseconds(fields.pop(name))
    if "peers" in config:
        fields.update(peers=int_array(config["peers"]), peer_count=len(config["peers"]))
    return _abi.Config(**fields)
