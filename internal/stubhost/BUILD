load("@rules_go//go:def.bzl", "go_library")

go_library(
    name = "stubhost",
    srcs = [
        "files.go",
        "nvml.go",
        "stubhost.go",
    ],
    embedsrcs = ["src/nvml.c"],
    importpath = "github.com/multipeer/multipeer/internal/stubhost",
    visibility = ["//:__subpackages__"],
    deps = [
        "//internal/nvml",
        "//internal/probe",
        "//internal/stub",
        "//internal/sysfs",
        "//internal/testenv",
        "@com_github_stretchr_testify//require",
    ],
)
