load("@rules_go//go:def.bzl", "go_library")

go_library(
    name = "device",
    srcs = [
        "device.go",
        "graph.go",
        "launch.go",
        "memory.go",
        "module.go",
        "resource.go",
        "stream.go",
        "sync.go",
    ],
    importpath = "github.com/multipeer/multipeer/device",
    visibility = ["//visibility:public"],
    deps = [
        "//devicehandle/include",
        "//internal/badarg",
        "//internal/cudadev",
        "//internal/driver",
        "//internal/env",
        "//internal/hostdev",
    ],
)
