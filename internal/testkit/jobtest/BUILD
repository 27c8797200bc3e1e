load("@rules_go//go:def.bzl", "go_library")

go_library(
    name = "jobtest",
    srcs = [
        "jobtest.go",
        "network.go",
    ],
    importpath = "github.com/multipeer/multipeer/internal/testkit/jobtest",
    visibility = ["//:__subpackages__"],
    deps = [
        "@com_github_stretchr_testify//require",
        "@org_golang_x_sys//unix",
    ],
)
