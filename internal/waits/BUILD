load("@rules_go//go:def.bzl", "go_library")

go_library(
    name = "waits",
    srcs = [
        "answer.go",
        "ask.go",
        "find.go",
        "waits.go",
    ],
    importpath = "github.com/multipeer/multipeer/internal/waits",
    visibility = ["//:__subpackages__"],
    deps = [
        "//internal/errmsg",
        "//internal/usersocket",
        "@org_golang_x_sync//errgroup",
    ],
)
