cmake_minimum_required(VERSION 3.20)
set(CMAKE_CUDA_ARCHITECTURES 80 CACHE STRING "The GPUs to build for")
project(ring LANGUAGES CXX CUDA)

set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI REQUIRED)
find_package(NVSHMEM 3.0 REQUIRED)

add_executable(ring ring.cu)
set_target_properties(ring PROPERTIES CUDA_SEPARABLE_COMPILATION ON)
target_link_libraries(ring PRIVATE nvshmem::nvshmem_host nvshmem::nvshmem_device MPI::MPI_CXX)
