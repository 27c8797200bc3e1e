load("@rules_go//go:def.bzl", "go_library")

go_library(
    name = "subtransport",
    srcs = [
        "network.go",
        "subtransport.go",
    ],
    importpath = "github.com/multipeer/multipeer/internal/subtransport",
    visibility = ["//:__subpackages__"],
    deps = [
        "//device",
        "//internal/control",
        "//internal/layout",
        "//internal/probe",
        "//internal/queue",
        "//topology",
    ],
)
