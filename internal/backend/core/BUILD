load("@rules_go//go:def.bzl", "go_library")

go_library(
    name = "core",
    srcs = [
        "checker.go",
        "core.go",
        "lifetime.go",
        "resource.go",
        "scope.go",
        "watch.go",
    ],
    importpath = "github.com/multipeer/multipeer/internal/backend/core",
    visibility = ["//:__subpackages__"],
    deps = ["//internal/backend/driver"],
)
