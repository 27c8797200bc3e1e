"""What all objects of one transport share."""

from ._library import lib
from ._memory import Memory
from ._stream import Streams


class Rank:
    def __init__(self, transport: int) -> None:
        gpu: int = lib.mp_transport_gpu(transport)
        self.id = transport
        self.memory = Memory(None if gpu < 0 else gpu)
        self.streams = Streams(transport, self.memory)
