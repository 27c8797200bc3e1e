load("@rules_go//go:def.bzl", "go_library")

go_library(
    name = "devicehandle",
    srcs = [
        "devicehandle.go",
        "status.go",
    ],
    importpath = "github.com/multipeer/multipeer/devicehandle",
    visibility = ["//visibility:public"],
    deps = ["//internal/layout"],
)
