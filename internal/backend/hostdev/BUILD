load("@rules_go//go:def.bzl", "go_library")

go_library(
    name = "hostdev",
    srcs = [
        "cgo.go",
        "compile.go",
        "crash.c",
        "device.go",
        "driverfile.go",
        "loops.go",
        "memory.go",
        "module.go",
        "multicast.go",
        "nocgo.go",
        "rdma.go",
        "register.go",
        "scan.go",
        "stream.go",
    ],
    cgo = True,
    importpath = "github.com/multipeer/multipeer/internal/backend/hostdev",
    visibility = ["//:__subpackages__"],
    deps = [
        "//internal/abi/dl",
        "//internal/backend/buildcache",
        "//internal/backend/driver",
        "@com_github_ebitengine_purego//:purego",
        "@org_golang_x_sys//unix",
    ],
)
