load("@rules_go//go:def.bzl", "go_library")

go_library(
    name = "doctor",
    srcs = [
        "doctor.go",
        "needs.go",
        "rdma.go",
        "slow.go",
    ],
    importpath = "github.com/multipeer/multipeer/internal/doctor",
    visibility = ["//:__subpackages__"],
    deps = [
        "//device",
        "//internal/cudadev",
        "//internal/env",
        "//internal/ibverbs",
        "//internal/netaddr",
        "//internal/probe",
        "//internal/remedy",
        "//mnnvl",
        "//topology",
    ],
)
