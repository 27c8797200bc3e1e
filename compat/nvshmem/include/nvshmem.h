// NVSHMEM's API, extensions included, on multipeer. It needs C++17. See docs/nvshmem.md.
#pragma once

#include "multipeer_nvshmem/families.h"
#include "multipeer_nvshmem/job.h"
