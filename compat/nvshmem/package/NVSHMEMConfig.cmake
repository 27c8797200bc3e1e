# NVSHMEM's targets, on multipeer. The device library is all in the headers, so nothing needs device linking.
if(TARGET nvshmem::nvshmem_host)
  return()
endif()

get_filename_component(_nvshmem_home "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
set(NVSHMEM_INCLUDE_DIR "${_nvshmem_home}/include")

add_library(nvshmem::nvshmem_host SHARED IMPORTED)
set_target_properties(nvshmem::nvshmem_host PROPERTIES
  IMPORTED_LOCATION "${_nvshmem_home}/lib/libmultipeer_nvshmem.so.1"
  IMPORTED_SONAME libmultipeer_nvshmem.so.1
  INTERFACE_INCLUDE_DIRECTORIES "${NVSHMEM_INCLUDE_DIR}")

foreach(_nvshmem_target nvshmem::nvshmem_device nvshmem::nvshmem)
  add_library(${_nvshmem_target} INTERFACE IMPORTED)
  set_target_properties(${_nvshmem_target} PROPERTIES INTERFACE_LINK_LIBRARIES nvshmem::nvshmem_host)
endforeach()

# A feature of a language that the project has not enabled would be an error.
get_property(_nvshmem_languages GLOBAL PROPERTY ENABLED_LANGUAGES)
if("CXX" IN_LIST _nvshmem_languages)
  set_property(TARGET nvshmem::nvshmem_host APPEND PROPERTY INTERFACE_COMPILE_FEATURES cxx_std_17)
endif()
if("CUDA" IN_LIST _nvshmem_languages)
  set_property(TARGET nvshmem::nvshmem_host APPEND PROPERTY INTERFACE_COMPILE_FEATURES cuda_std_17)
endif()

unset(_nvshmem_home)
unset(_nvshmem_languages)
