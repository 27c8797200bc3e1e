// The built-in kernels: generate.sh makes PTX of this file, and host.cc includes it.
#include "atomic.cuh"
#include "bench.cuh"
#include "check.cuh"
#include "pattern.cuh"
#include "pieces.cuh"
#include "tokens.cuh"
