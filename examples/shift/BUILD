load("@rules_go//go:def.bzl", "go_binary", "go_library")

go_library(
    name = "shift_lib",
    srcs = ["main.go"],
    embedsrcs = ["shift.cu"],
    importpath = "github.com/multipeer/multipeer/examples/shift",
    visibility = ["//visibility:private"],
    deps = [
        "//bootstrap",
        "//device",
        "//transport",
    ],
)

go_binary(
    name = "shift",
    embed = [":shift_lib"],
    visibility = ["//visibility:public"],
)
