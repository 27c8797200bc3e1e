# `.ci/bazel.sh` refreshes the BUILD files. Tests are left to `go test`: they start compilers and launchers.
#
# gazelle:prefix github.com/multipeer/multipeer
# gazelle:build_file_name BUILD
# gazelle:go_naming_convention import
# gazelle:go_naming_convention_external import
# gazelle:proto disable_global
# gazelle:exclude **/*_test.go
# gazelle:exclude **/testdata
# gazelle:exclude python
# gazelle:exclude tests

# The device library, for kernels: <multipeer/device.cuh> and the rest.
alias(
    name = "headers",
    actual = "//devicehandle/include:headers",
    visibility = ["//visibility:public"],
)
