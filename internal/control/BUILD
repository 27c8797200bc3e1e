load("@rules_go//go:def.bzl", "go_library")

go_library(
    name = "control",
    srcs = [
        "door.go",
        "inquiry.go",
        "plane.go",
        "regroup.go",
        "step.go",
        "vigil.go",
    ],
    importpath = "github.com/multipeer/multipeer/internal/control",
    visibility = ["//:__subpackages__"],
    deps = [
        "//bootstrap",
        "//internal/badarg",
        "//internal/blame",
        "//internal/env",
        "//internal/mesh",
        "//internal/netaddr",
        "//internal/nvtx",
        "//internal/talk",
        "//internal/wire",
        "@org_golang_x_sync//errgroup",
    ],
)
