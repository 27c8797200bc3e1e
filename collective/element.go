package collective

import "fmt"

// A Type is a type of element that can be reduced.
type Type uint32

// The types. Those of 16 bits are reduced as Float32, and rounded to the nearest.
const (
	Float32 Type = iota
	Float16
	BFloat16
	Int32
	Int64
)

var types = [...]struct {
	name string
	size int
}{Float32: {"f32", 4}, Float16: {"f16", 2}, BFloat16: {"bf16", 2}, Int32: {"i32", 4}, Int64: {"i64", 8}}

// Size returns the bytes of one element, or 0 if there is no such type.
func (t Type) Size() int {
	if int(t) >= len(types) {
		return 0
	}
	return types[t].size
}

func (t Type) String() string {
	if t.Size() == 0 {
		return fmt.Sprintf("Type(%d)", uint32(t))
	}
	return types[t].name
}

// An Op combines elements.
type Op uint32

// The operations. Sums of integers wrap, and a NaN wins a Min or a Max.
const (
	Sum Op = iota
	Min
	Max
)

func (o Op) String() string {
	if o > Max {
		return fmt.Sprintf("Op(%d)", uint32(o))
	}
	return [...]string{Sum: "sum", Min: "min", Max: "max"}[o]
}
