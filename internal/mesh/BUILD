load("@rules_go//go:def.bzl", "go_library")

go_library(
    name = "mesh",
    srcs = [
        "connect.go",
        "gather.go",
        "link.go",
        "mesh.go",
        "message.go",
        "over.go",
        "roll.go",
        "verdict.go",
    ],
    importpath = "github.com/multipeer/multipeer/internal/mesh",
    visibility = ["//:__subpackages__"],
    deps = [
        "//internal/blame",
        "//internal/netaddr",
        "//internal/wire",
    ],
)
