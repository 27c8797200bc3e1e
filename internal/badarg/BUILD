load("@rules_go//go:def.bzl", "go_library")

go_library(
    name = "badarg",
    srcs = [
        "backend.go",
        "badarg.go",
    ],
    importpath = "github.com/multipeer/multipeer/internal/badarg",
    visibility = ["//:__subpackages__"],
    deps = [
        "//internal/cuda",
        "//internal/driver",
    ],
)
