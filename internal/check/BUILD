load("@rules_go//go:def.bzl", "go_library")

go_library(
    name = "check",
    srcs = [
        "check.go",
        "report.go",
    ],
    importpath = "github.com/multipeer/multipeer/internal/check",
    visibility = ["//:__subpackages__"],
    deps = [
        "//device",
        "//ibgda",
        "//internal/kernels",
        "//topology",
        "//transport",
    ],
)
