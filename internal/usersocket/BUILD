load("@rules_go//go:def.bzl", "go_library")

go_library(
    name = "usersocket",
    srcs = ["usersocket.go"],
    importpath = "github.com/multipeer/multipeer/internal/usersocket",
    visibility = ["//:__subpackages__"],
    deps = ["@org_golang_x_sys//unix"],
)
