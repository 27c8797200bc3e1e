"""The command with-multipeer, which runs a program with multipeer in place of NCCL."""

import os
import signal
import sys
from pathlib import Path

from ._library import library_path


def main() -> None:
    script = Path(library_path()).parent.parent / "bin" / "with-multipeer"
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):  # by Python; exec would keep that
        signal.signal(ignored, signal.SIG_DFL)
    os.execv("/bin/sh", ["sh", str(script), *sys.argv[1:]])
