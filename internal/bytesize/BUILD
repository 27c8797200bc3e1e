load("@rules_go//go:def.bzl", "go_library")

go_library(
    name = "bytesize",
    srcs = ["bytesize.go"],
    importpath = "github.com/multipeer/multipeer/internal/bytesize",
    visibility = ["//:__subpackages__"],
)
