load("@rules_go//go:def.bzl", "go_library")

go_library(
    name = "talk",
    srcs = [
        "door.go",
        "talk.go",
    ],
    importpath = "github.com/multipeer/multipeer/internal/talk",
    visibility = ["//:__subpackages__"],
    deps = [
        "//internal/blame",
        "//internal/netaddr",
        "//internal/wire",
    ],
)
