load("@rules_go//go:def.bzl", "go_library")

go_library(
    name = "namefilter",
    srcs = ["namefilter.go"],
    importpath = "github.com/multipeer/multipeer/internal/namefilter",
    visibility = ["//:__subpackages__"],
)
