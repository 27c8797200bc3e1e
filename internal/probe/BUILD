load("@rules_go//go:def.bzl", "go_library")

go_library(
    name = "probe",
    srcs = [
        "probe.go",
        "routes.go",
    ],
    importpath = "github.com/multipeer/multipeer/internal/probe",
    visibility = ["//:__subpackages__"],
    deps = [
        "//internal/nvml",
        "//internal/sysfs",
        "@com_github_ebitengine_purego//:purego",
        "@org_golang_x_sys//unix",
    ],
)
