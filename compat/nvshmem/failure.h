// How a failure ends the program, since NVSHMEM's calls cannot return one.
#pragma once

#include <multipeer.h>

#include <string>

namespace multipeer::nvshmem {

// Prints the cause, passes it to the other PEs, and ends the process.
[[noreturn]] void fail(const std::string& cause);

// Fails with the thread's last error unless the result is MP_OK.
void check(mp_result result);

// Gives the PE's number for messages.
void name_pe(int rank);

// From now on any failure of the transport ends the process, whatever the program is doing.
void watch(mp_transport transport);

// Closes the watched transport, if there is one.
void close_watched();

}  // namespace multipeer::nvshmem
