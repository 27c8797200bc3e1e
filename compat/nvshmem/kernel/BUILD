load("@rules_go//go:def.bzl", "go_library")

go_library(
    name = "kernel",
    srcs = ["kernel.go"],
    importpath = "github.com/multipeer/multipeer/compat/nvshmem/kernel",
    visibility = ["//visibility:public"],
)
