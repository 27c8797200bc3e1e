load("@rules_go//go:def.bzl", "go_library")

go_library(
    name = "sysfs",
    srcs = [
        "pci.go",
        "rdma.go",
        "sysfs.go",
    ],
    importpath = "github.com/multipeer/multipeer/internal/sysfs",
    visibility = ["//:__subpackages__"],
    deps = ["@org_golang_x_sys//unix"],
)
