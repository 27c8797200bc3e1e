load("@rules_go//go:def.bzl", "go_library")

go_library(
    name = "netaddr",
    srcs = [
        "choose.go",
        "endpoint.go",
    ],
    importpath = "github.com/multipeer/multipeer/internal/netaddr",
    visibility = ["//:__subpackages__"],
    deps = [
        "//internal/env",
        "//internal/namefilter",
    ],
)
