load("@rules_go//go:def.bzl", "go_library")

go_library(
    name = "links",
    srcs = [
        "atomics.go",
        "exchange.go",
        "links.go",
        "locks.go",
        "networks.go",
        "pairing.go",
        "pooled.go",
        "publish.go",
        "space.go",
        "standin.go",
        "tables.go",
        "trials.go",
    ],
    importpath = "github.com/multipeer/multipeer/transport/internal/links",
    visibility = ["//:__subpackages__"],
    deps = [
        "//device",
        "//internal/control",
        "//internal/errmsg",
        "//internal/layout",
        "//internal/queue",
        "//internal/subtransport",
        "//topology",
        "@org_golang_x_sync//errgroup",
    ],
)
