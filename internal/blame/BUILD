load("@rules_go//go:def.bzl", "go_library")

go_library(
    name = "blame",
    srcs = ["blame.go"],
    importpath = "github.com/multipeer/multipeer/internal/blame",
    visibility = ["//:__subpackages__"],
)
