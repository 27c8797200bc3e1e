load("@rules_go//go:def.bzl", "go_library")

go_library(
    name = "rendezvous",
    srcs = [
        "member.go",
        "refusal.go",
        "rendezvous.go",
        "return.go",
        "root.go",
        "secret.go",
    ],
    importpath = "github.com/multipeer/multipeer/bootstrap/internal/rendezvous",
    visibility = ["//:__subpackages__"],
    deps = [
        "//internal/control",
        "//internal/env",
        "//internal/errmsg",
        "//internal/wire",
        "@org_golang_x_sys//unix",
    ],
)
