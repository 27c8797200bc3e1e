"""A failure is raised as one, and closing hides none."""

import signal
import subprocess
import threading

import pytest
from rig import PATIENCE, alone, job, start

import multipeer
from multipeer._library import lib, new


@pytest.mark.parametrize("timeout", [0, 0.01, 0.2, None])
def test_a_fatal_timeout_is_never_the_deadline_of_a_sync(timeout):
    with alone(wait_timeout=0.2) as t:
        t.enable_calls()
        stream = t.new_stream()
        t.world.consume(0, 0, stream=stream)
        with pytest.raises(multipeer.FaultError, match="timed out"):
            while True:
                with pytest.raises(multipeer.DeadlineError):
                    stream.sync(timeout)
        with pytest.raises(multipeer.FaultError, match="timed out"):
            stream.sync(timeout=0)
        t.close()


def close_after_an_unseen_failure(before):
    """Rank 0 does `before`, and then fails the job by a call whose error it does not read."""
    ready = threading.Barrier(2, timeout=PATIENCE)

    def body(t):
        t.enable_calls()
        ready.wait()
        if t.rank == 1:
            with pytest.raises(multipeer.FaultError):
                t.world.consume(0, 0)
            return t.close()
        before(t)
        canceled = new(lib.mp_context_new, 10**12)
        lib.mp_context_cancel(canceled)
        with pytest.raises(multipeer.Error):
            lib.mp_transport_barrier(canceled, t._id)  # as when Ctrl-C has cut it short
        lib.mp_context_free(canceled)
        t.close()

    job(2, body)


def test_close_raises_a_failure_after_a_call_that_no_sync_has_checked():
    with pytest.raises(multipeer.FaultError, match="not checked.*canceled"):
        close_after_an_unseen_failure(lambda t: t.world.consume(1, 0, stream=t.new_stream()))


def test_close_only_prints_a_failure_that_has_affected_no_call(capfd):
    close_after_an_unseen_failure(lambda t: t.world.flush())
    assert "rank 0 closes a transport that has failed" in capfd.readouterr().err


def test_close_says_that_it_has_cut_a_call_short(capfd):
    t = alone()
    t.enable_calls()
    t.world.consume(0, 0, stream=t.new_stream())
    t.close()
    assert "closed before its kernels had ended" in capfd.readouterr().err


def test_close_is_quiet_after_the_failure_was_raised(capfd):
    t = alone(wait_timeout=0.2)
    t.enable_calls()
    with pytest.raises(multipeer.FaultError):
        t.world.consume(0, 0)
    t.close()
    assert "multipeer:" not in capfd.readouterr().err


def test_the_interpreter_ends_with_a_failure_that_nothing_has_raised():
    program = """
        import ctypes, multipeer, time
        t = multipeer.Transport.from_all_gather(0, 1, lambda x: [x], device_kind="host")
        source = '''#include <multipeer/device.cuh>
            extern "C" __global__ void fail(multipeer::Handle h, volatile int* ended) {
              (void)h.abort(multipeer::Code::bad_argument);
              *ended = 1;
            }'''
        fail, ended = t.compile(source).kernel("fail"), ctypes.c_int()
        fail.launch(1, 1, t.world, ctypes.addressof(ended), stream=t.new_stream())
        while not ended.value:
            time.sleep(0.01)
        print("buffered")
    """
    with start(program, stderr=subprocess.PIPE) as process:
        printed, errors = process.communicate(timeout=PATIENCE)
    assert (process.returncode, printed) == (1, "buffered\n") and "closing the transport" in errors


def test_a_crash_names_its_kernel(tmp_path):
    program = """
        import faulthandler, multipeer
        faulthandler.enable()
        t = multipeer.Transport.from_all_gather(0, 1, lambda x: [x], device_kind="host")
        source = 'extern "C" __global__ void wild(int* p) { if (blockIdx.x) *p = 1; }'
        t.compile(source).kernel("wild").launch(2, 1, 16)
    """
    with start(program, stderr=subprocess.PIPE, cwd=tmp_path) as process:
        errors = process.communicate(timeout=PATIENCE)[1]
    assert "kernel wild crashed in block (1, 0, 0), thread (0, 0, 0)" in errors
    assert process.returncode == -signal.SIGSEGV


def test_refuses_an_unknown_way_to_fail():
    with pytest.raises(multipeer.BadArgumentError, match="on_failure 'ignore'.*raise, exit"):
        alone(on_failure="ignore")
