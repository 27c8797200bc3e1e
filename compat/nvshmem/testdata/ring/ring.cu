// Passes each PE's number to the next. The PEs are those of an MPI communicator, in reverse order.
#include <mpi.h>
#include <nvshmem.h>
#include <nvshmemx.h>

__global__ void __launch_bounds__(1024) pass(int* inbox) {
  nvshmem_int_p(inbox, nvshmem_my_pe(), (nvshmem_my_pe() + 1) % nvshmem_n_pes());
}

int main(int argc, char** argv) {
  int rank;
  MPI_Comm reversed;
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_split(MPI_COMM_WORLD, 0, -rank, &reversed);
  nvshmemx_init_attr_t attr = NVSHMEMX_INIT_ATTR_INITIALIZER;
  attr.mpi_comm = &reversed;
  nvshmemx_init_attr(NVSHMEMX_INIT_WITH_MPI_COMM, &attr);

  const int me = nvshmem_my_pe(), size = nvshmem_n_pes();
  int* inbox = static_cast<int*>(nvshmem_malloc(sizeof(int)));
#ifdef MULTIPEER_HOST_DEVICE
  multipeer::host::launch(1, 1, 0, [=] { pass(inbox); });
#else
  pass<<<1, 1>>>(inbox);
#endif
  nvshmemx_barrier_all_on_stream(nullptr);
  const int received = nvshmemx_int_g_on_stream(inbox, me, nullptr);
  nvshmem_free(inbox);
  nvshmem_finalize();
  MPI_Finalize();
  return me == size - 1 - rank && received == (me + size - 1) % size ? 0 : 1;
}
