load("@rules_go//go:def.bzl", "go_library")

go_library(
    name = "diagram",
    srcs = [
        "canvas.go",
        "diagram.go",
        "nvlinks.go",
        "tree.go",
    ],
    importpath = "github.com/multipeer/multipeer/cmd/multipeer/internal/diagram",
    visibility = ["//:__subpackages__"],
    deps = [
        "//cmd/multipeer/internal/ui",
        "//internal/errmsg",
        "//topology",
        "@com_github_charmbracelet_x_ansi//:ansi",
    ],
)
