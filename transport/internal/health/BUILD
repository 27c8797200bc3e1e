load("@rules_go//go:def.bzl", "go_library")

go_library(
    name = "health",
    srcs = [
        "exit.go",
        "health.go",
        "misuse.go",
        "poll.go",
        "report.go",
        "space.go",
        "states.go",
        "waits.go",
        "watchdog.go",
    ],
    importpath = "github.com/multipeer/multipeer/transport/internal/health",
    visibility = ["//transport:__subpackages__"],
    deps = [
        "//device",
        "//internal/backend/core",
        "//internal/control",
        "//internal/errmsg",
        "//internal/layout",
        "//internal/waits",
        "@com_github_ebitengine_purego//:purego",
    ],
)
