// The built-in kernels: generate.sh makes PTX of this file, and host.cc includes it.
#include "bench.cuh"
#include "check.cuh"
#include "pattern.cuh"
#include "pieces.cuh"
#include "sync.cuh"
#include "tokens.cuh"
