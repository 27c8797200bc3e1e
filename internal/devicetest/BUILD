load("@rules_go//go:def.bzl", "go_library")

go_library(
    name = "devicetest",
    srcs = ["devicetest.go"],
    importpath = "github.com/multipeer/multipeer/internal/devicetest",
    visibility = ["//:__subpackages__"],
    deps = [
        "//device",
        "//internal/stub",
        "//internal/testenv",
        "@com_github_stretchr_testify//assert",
        "@com_github_stretchr_testify//require",
    ],
)
