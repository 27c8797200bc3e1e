load("@rules_go//go:def.bzl", "go_library")

go_library(
    name = "layout",
    srcs = [
        "checks.go",
        "counters.go",
        "handle.go",
        "hostpage.go",
        "layout.go",
        "page.go",
        "queue.go",
        "rankstate.go",
        "refusal.go",
        "shape.go",
        "waitreport.go",
    ],
    importpath = "github.com/multipeer/multipeer/internal/layout",
    visibility = ["//:__subpackages__"],
)
