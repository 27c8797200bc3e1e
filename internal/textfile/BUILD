load("@rules_go//go:def.bzl", "go_library")

go_library(
    name = "textfile",
    srcs = ["textfile.go"],
    importpath = "github.com/multipeer/multipeer/internal/textfile",
    visibility = ["//:__subpackages__"],
)
