"""Connects GPU ranks, and gives kernels one handle for all peers.

    with multipeer.Transport.from_env() as t:
        x = torch.from_dlpack(t.new_window(4096).array("float32"))
        multipeer.Communicator(t.world).all_reduce(x)

Importing loads nothing. The first transport loads the library, which does not survive fork.
"""

from ._abi import MAX_RANGES
from ._allocator import torch_allocator, torch_pool
from ._batch import Completion
from ._collective import Communicator
from ._config import Config
from ._errors import (
    BadArgumentError,
    ClosedError,
    CommunicatorError,
    DeadlineError,
    Error,
    FaultError,
    ForkedError,
    NoLauncherError,
    NotResidentError,
    NotSupportedError,
)
from ._experts import ExpertBatch, Experts, Routing
from ._handle import Handle
from ._incoming import Consume, Recv, Wait
from ._kernel import Kernel, Module
from ._library import include_dir, library_path
from ._status import Status
from ._stream import Stream
from ._team import Team
from ._transport import Transport
from ._window import Array, Window

__version__ = "0.2.0"

__all__ = [
    "MAX_RANGES",
    "Array",
    "BadArgumentError",
    "ClosedError",
    "Communicator",
    "CommunicatorError",
    "Completion",
    "Config",
    "Consume",
    "DeadlineError",
    "Error",
    "ExpertBatch",
    "Experts",
    "FaultError",
    "ForkedError",
    "Handle",
    "Kernel",
    "Module",
    "NoLauncherError",
    "NotResidentError",
    "NotSupportedError",
    "Recv",
    "Routing",
    "Status",
    "Stream",
    "Team",
    "Transport",
    "Wait",
    "Window",
    "include_dir",
    "library_path",
    "torch_allocator",
    "torch_pool",
]
