load("@rules_go//go:def.bzl", "go_library")

go_library(
    name = "bootstrap",
    srcs = [
        "address.go",
        "board.go",
        "bootstrap.go",
        "fromenv.go",
        "inprocess.go",
        "meet.go",
        "mpi.go",
        "slurm.go",
        "subset.go",
        "torch.go",
        "uniqueid.go",
    ],
    importpath = "github.com/multipeer/multipeer/bootstrap",
    visibility = ["//visibility:public"],
    deps = [
        "//internal/blame",
        "//internal/env",
        "//internal/mesh",
        "//internal/mpi",
        "//internal/netaddr",
        "//internal/pmi",
        "//internal/pmix",
        "//internal/rendezvous",
        "//internal/slurm",
        "//internal/torchstore",
        "//internal/wire",
        "@org_golang_x_sys//unix",
    ],
)
