load("@rules_go//go:def.bzl", "go_binary", "go_library")

go_library(
    name = "multipeer_lib",
    srcs = [
        "bench.go",
        "check.go",
        "complete.go",
        "doctor.go",
        "dump.go",
        "job.go",
        "job_local.go",
        "main.go",
        "plan.go",
        "root.go",
        "run.go",
        "topo.go",
    ],
    importpath = "github.com/multipeer/multipeer/cmd/multipeer",
    visibility = ["//visibility:private"],
    deps = [
        "//bootstrap",
        "//device",
        "//internal/bench",
        "//internal/bytesize",
        "//internal/check",
        "//internal/diagram",
        "//internal/doctor",
        "//internal/env",
        "//internal/launch",
        "//internal/planview",
        "//internal/ui",
        "//topology",
        "//transport",
        "@com_github_spf13_cobra//:cobra",
        "@org_golang_x_sys//unix",
    ],
)

go_binary(
    name = "multipeer",
    embed = [":multipeer_lib"],
    visibility = ["//visibility:public"],
)
