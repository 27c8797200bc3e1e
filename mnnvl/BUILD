load("@rules_go//go:def.bzl", "go_library")

go_library(
    name = "mnnvl",
    srcs = ["fabric.go"],
    importpath = "github.com/multipeer/multipeer/mnnvl",
    visibility = ["//visibility:public"],
)
