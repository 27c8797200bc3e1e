cmake_minimum_required(VERSION 3.20)
project(halo LANGUAGES CXX)

option(HOST_DEVICE "Run the kernel on the CPU, which needs no CUDA" OFF)

set(CMAKE_CXX_STANDARD 17)
set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI REQUIRED)
find_package(Threads REQUIRED)
find_package(multipeer 0.1 REQUIRED)

if(HOST_DEVICE)
  set_source_files_properties(halo.cu PROPERTIES LANGUAGE CXX)
else()
  set(CMAKE_CUDA_STANDARD 17)
  set(CMAKE_CUDA_ARCHITECTURES 80 CACHE STRING "The GPUs to build for: 80 or later")
  enable_language(CUDA)
endif()

add_executable(halo halo.cu)
target_link_libraries(halo PRIVATE multipeer::multipeer MPI::MPI_CXX Threads::Threads)
