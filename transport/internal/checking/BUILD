load("@rules_go//go:def.bzl", "go_library")

go_library(
    name = "checking",
    srcs = [
        "checking.go",
        "host.cc",
        "host_cgo.go",
        "windows.go",
    ],
    cgo = True,
    clinkopts = ["-pthread"],
    cxxopts = ["-std=c++17 -O2 -fno-strict-aliasing -Itransport/internal/checking/devicehandle/include"],
    embedsrcs = [
        "ptx/sweep.sm_80.ptx",
        "sweep.cu",
    ],
    importpath = "github.com/multipeer/multipeer/transport/internal/checking",
    visibility = ["//transport:__subpackages__"],
    deps = [
        "//device",
        "//devicehandle/include",
        "//internal/backend/core",
        "//internal/backend/driver",
        "//internal/backend/prebuilt",
        "//internal/layout",
        "//internal/subtransport",
    ],
)
