load("@rules_go//go:def.bzl", "go_library")

go_library(
    name = "wire",
    srcs = [
        "conn.go",
        "dial.go",
        "endpoint.go",
        "fork.c",
        "fork.go",
        "fork_cgo.go",
        "handshake.go",
        "interfaces.go",
        "listener.go",
        "lobby.go",
    ],
    cgo = True,
    importpath = "github.com/multipeer/multipeer/internal/wire",
    visibility = ["//:__subpackages__"],
    deps = [
        "//internal/env",
        "@com_github_flynn_noise//:noise",
        "@org_golang_x_sys//unix",
    ],
)
