load("@rules_go//go:def.bzl", "go_library")

go_library(
    name = "device",
    srcs = [
        "arguments.go",
        "checking.go",
        "device.go",
        "graph.go",
        "launch.go",
        "lifetime.go",
        "memory.go",
        "module.go",
        "order.go",
        "params.go",
        "private.go",
        "stream.go",
        "sync.go",
    ],
    importpath = "github.com/multipeer/multipeer/device",
    visibility = ["//visibility:public"],
    deps = [
        "//devicehandle/include",
        "//internal/backend/core",
        "//internal/backend/cudadev",
        "//internal/backend/driver",
        "//internal/backend/hostdev",
        "//internal/env",
        "//internal/errmsg",
    ],
)
