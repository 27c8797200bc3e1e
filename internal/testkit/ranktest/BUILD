load("@rules_go//go:def.bzl", "go_library")

go_library(
    name = "ranktest",
    srcs = [
        "leak.go",
        "paths.go",
        "process.go",
        "ranktest.go",
        "standin.go",
    ],
    importpath = "github.com/multipeer/multipeer/internal/testkit/ranktest",
    visibility = ["//:__subpackages__"],
    deps = [
        "//bootstrap",
        "//device",
        "//internal/env",
        "//internal/testkit/stub",
        "//internal/testkit/stubhost",
        "//internal/testkit/stubnic",
        "//internal/testkit/testenv",
        "//internal/waits",
        "//topology",
        "//transport",
        "@com_github_stretchr_testify//assert",
        "@com_github_stretchr_testify//require",
        "@org_uber_go_goleak//:goleak",
    ],
)
