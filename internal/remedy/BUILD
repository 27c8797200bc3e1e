load("@rules_go//go:def.bzl", "go_library")

go_library(
    name = "remedy",
    srcs = ["remedy.go"],
    importpath = "github.com/multipeer/multipeer/internal/remedy",
    visibility = ["//:__subpackages__"],
)
