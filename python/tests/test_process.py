"""What needs a process of its own: signals, fork and the interpreter's end."""

import os
import secrets
import signal
import socket
import subprocess

import pytest
from rig import PATIENCE, job, start

ALONE = 'multipeer.Transport.from_all_gather(0, 1, lambda x: [x], device_kind="host")'


def output(process):
    with process:
        try:
            printed = process.communicate(timeout=PATIENCE)[0]
        finally:
            process.kill()
    assert process.returncode == 0
    return printed


@pytest.mark.parametrize(
    "wait",
    ["multipeer.Transport.from_all_gather(0, 2, lambda x: [x, x])", "t.world.consume(0, 0)"],
    ids=["meeting", "stream"],
)
def test_ctrl_c_ends_a_wait(wait):
    process = start(f"""
        import multipeer, signal, threading
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell may have it ignored
        try:
            with {ALONE} as t:
                t.enable_calls()
                threading.Timer(0.3, lambda: print("waiting", flush=True)).start()
                {wait}
        except KeyboardInterrupt:
            print("interrupted")
    """)
    assert process.stdout.readline() == "waiting\n"
    process.send_signal(signal.SIGINT)
    assert output(process) == "interrupted\n"


def test_ctrl_c_ends_the_wait_of_close_for_a_stopped_peer():
    program = """
        import multipeer, numpy, signal, threading
        signal.signal(signal.SIGINT, signal.default_int_handler)
        t = multipeer.Transport.from_env(device_kind="host", transport="tcp", timeout=3600)
        t.enable_calls()
        array = numpy.from_dlpack(t.new_window(8).array())
        t.world.put(1 - t.rank, array[:4], array[4:])
        t.world.flush()
        t.barrier()
        print("ready", flush=True)
        input()
        t.world.put(1, array[:4], array[4:])
        threading.Timer(0.3, lambda: print("closing", flush=True)).start()
        try:
            t.close()
        except KeyboardInterrupt:
            print("interrupted")
    """
    with socket.create_server(("127.0.0.1", 0)) as root:
        env = os.environ | {
            "MULTIPEER_SIZE": "2",
            "MULTIPEER_TOKEN": secrets.token_hex(),
            "MULTIPEER_ADDR": f"127.0.0.1:{root.getsockname()[1]}",
        }
        first = env | {"MULTIPEER_RANK": "0", "MULTIPEER_LISTEN_FD": str(root.fileno())}
        closer = start(program, env=first, pass_fds=[root.fileno()], stdin=subprocess.PIPE)
    with start(program, env=env | {"MULTIPEER_RANK": "1"}, stdin=subprocess.PIPE) as peer:
        try:
            # A rank may leave a barrier before its own part is sent, so both must be past it.
            assert closer.stdout.readline() == peer.stdout.readline() == "ready\n"
            peer.send_signal(signal.SIGSTOP)
            assert os.WIFSTOPPED(os.waitpid(peer.pid, os.WUNTRACED)[1])
            print(file=closer.stdin, flush=True)
            assert closer.stdout.readline() == "closing\n"
            closer.send_signal(signal.SIGINT)
            assert output(closer) == "interrupted\n"
        finally:
            peer.kill()
            closer.kill()


def test_a_child_of_fork_can_use_the_library_only_if_it_loads_it():
    program = f"""
        import multipeer, numpy, os, sys, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        if not os.fork():
            {ALONE}.close()
            sys.exit(print("before: works"))
        assert os.wait()[1] == 0
        with {ALONE} as t:
            array = numpy.from_dlpack(t.new_window(8).array())
            if not os.fork():
                del array
                try:
                    t.barrier()
                except multipeer.ForkedError:
                    sys.exit(print("after: refused"))
            assert os.wait()[1] == 0
            t.barrier()
    """
    assert output(start(program)) == "before: works\nafter: refused\n"


def internet_sockets():
    count = 0
    for name in os.listdir("/proc/self/fd"):
        try:
            found = socket.socket(fileno=int(name))
        except OSError:
            continue
        count += found.family in (socket.AF_INET, socket.AF_INET6)
        found.detach()
    return count


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_child_of_fork_holds_no_connection_that_would_hide_its_parents_death():
    def body(t):
        t.barrier()
        if t.rank == 0:
            assert internet_sockets() > others
            if not (child := os.fork()):
                os._exit(internet_sockets())
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == others
        t.barrier()

    with socket.socket():  # the program's own stays open
        others = internet_sockets()
        job(2, body)


def test_exits_with_a_waiting_kernel_and_a_live_array():
    program = f"""
        import atexit, numpy
        atexit.register(lambda: print("closed" if not t.connected(0) else "open"))
        import multipeer
        t = {ALONE}
        t.enable_calls()
        array = numpy.from_dlpack(t.new_window(8).array())
        t.world.recv(0, array, stream=t.new_stream())
    """
    assert output(start(program)) == "closed\n"


def test_an_interrupt_at_any_moment_of_a_wait_stays_one():
    process = start("""
        import random, signal
        from multipeer._waiting import wait

        class Interrupt(BaseException):
            pass

        def interrupt(*_):
            due.clear()  # Python drops what a finalizer raises, so the loop must end by itself too
            raise Interrupt

        wait(lambda context: None)  # loads the library
        signal.signal(signal.SIGALRM, interrupt)
        moments = random.Random(1)
        for _ in range(2000):
            try:
                due = [True]
                signal.setitimer(signal.ITIMER_REAL, moments.uniform(1e-6, 3e-4))
                while due:
                    wait(lambda context: None)
            except Interrupt:
                pass
        print("whole")
    """)
    assert output(process) == "whole\n"
