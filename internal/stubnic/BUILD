load("@rules_go//go:def.bzl", "go_library")

go_library(
    name = "stubnic",
    srcs = ["stubnic.go"],
    embedsrcs = [
        "libverbs/doorbell.h",
        "libverbs/libverbs.cc",
        "libverbs/nic.h",
        "libverbs/queue_pair.h",
        "libverbs/ring.h",
        "libverbs/state.h",
        "libverbs/verbs.h",
    ],
    importpath = "github.com/multipeer/multipeer/internal/stubnic",
    visibility = ["//:__subpackages__"],
    deps = [
        "//internal/dl",
        "//internal/driver",
        "//internal/probe",
        "//internal/stub",
        "//internal/stubhost",
        "//internal/testenv",
        "@com_github_stretchr_testify//assert",
        "@com_github_stretchr_testify//require",
    ],
)
