load("@rules_go//go:def.bzl", "go_library")

go_library(
    name = "stub",
    srcs = [
        "cluster.go",
        "journal.go",
        "machine.go",
        "machines.go",
        "process.go",
    ],
    embedsrcs = [
        "libcuda/call.h",
        "libcuda/context.h",
        "libcuda/kernels.h",
        "libcuda/libcuda.cc",
        "libcuda/memory.h",
        "libcuda/multicast.h",
        "libcuda/pointers.h",
        "libcuda/rdma.h",
        "libcuda/sharing.h",
        "libcuda/stream.h",
    ],
    importpath = "github.com/multipeer/multipeer/internal/stub",
    visibility = ["//:__subpackages__"],
    deps = [
        "//device",
        "//devicehandle/include",
        "//internal/buildcache",
        "//internal/cuda",
        "//internal/cudadev",
        "//internal/driver",
        "//internal/hostdev",
        "//internal/testenv",
        "@com_github_stretchr_testify//assert",
        "@com_github_stretchr_testify//require",
        "@org_golang_x_sys//unix",
    ],
)
