load("@rules_go//go:def.bzl", "go_library")

go_library(
    name = "fdpass",
    srcs = [
        "fdpass.go",
        "fetch.go",
        "server.go",
    ],
    importpath = "github.com/multipeer/multipeer/internal/fdpass",
    visibility = ["//:__subpackages__"],
    deps = [
        "//internal/usersocket",
        "@org_golang_x_sys//unix",
    ],
)
