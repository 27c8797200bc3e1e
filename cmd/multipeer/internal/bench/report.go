package bench

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/multipeer/multipeer/cmd/multipeer/internal/plot"
	"github.com/multipeer/multipeer/device"
	"github.com/multipeer/multipeer/internal/env"
	"github.com/multipeer/multipeer/internal/kernels"
	"github.com/multipeer/multipeer/topology"
)

// Report is the outcome of a benchmark.
type Report struct {
	Name       string                `json:"name"`
	Call       string                `json:"call,omitempty"`
	OK         bool                  `json:"ok"`
	Error      string                `json:"error,omitempty"` // why it is not OK
	Ranks      int                   `json:"ranks"`
	Device     device.Kind           `json:"device"`
	DeviceName string                `json:"device_name"`
	First      int                   `json:"first,omitempty"`
	Peer       int                   `json:"peer"` // of rank First
	Transport  topology.Transport    `json:"transport"`
	Link       topology.Link         `json:"link"`
	Executor   topology.ExecutorKind `json:"executor,omitempty"` // of atomic
	Rows       []Row                 `json:"rows"`

	AllRanks   bool    `json:"everyone,omitempty"`    // all ranks took part
	MemoryGBps float64 `json:"memory_gbps,omitempty"` // what a large copy reads and writes; set if a row has OfLimit
}

// Row is the outcome for one size.
type Row struct {
	Bytes        int     `json:"bytes"`
	Microseconds float64 `json:"us"`    // of one call in the median sample; of half a round trip in pingpong
	GBps         float64 `json:"gbps"`  // 10^9 payload bytes a second
	Wrong        int64   `json:"wrong"` // bytes
	Blocks       int     `json:"blocks"`
	Threads      int     `json:"threads,omitempty"`     // zero for a stream call
	MemcpyGBps   float64 `json:"memcpy_gbps,omitempty"` // in put: the rate of the device's own copy

	Ranges         int     `json:"ranges,omitempty"`           // of a batch, each of Bytes. GBps is for a list on the host.
	DeviceListGBps float64 `json:"device_list_gbps,omitempty"` // for a list on the device
	PutGBps        float64 `json:"put_gbps,omitempty"`         // for one put of as many bytes

	ColdMicroseconds float64  `json:"cold_us,omitempty"` // of half a round trip after Options.Cold
	Startup          *Startup `json:"startup,omitempty"` // of the slowest rank

	Algorithm          string  `json:"algorithm,omitempty"`      // of a collective: see collective.Plan
	KernelMicroseconds float64 `json:"kernel_us,omitempty"`      // of a small all-reduce by one block, inside a kernel
	TrafficGBps        float64 `json:"traffic_gbps,omitempty"`   // counting the minimum that all ranks must read and write
	OfLimit            float64 `json:"of_limit,omitempty"`       // TrafficGBps as a share of Report.MemoryGBps
	Step               string  `json:"step,omitempty"`           // of moe: a kind of dispatch, or combine
	Tokens             int     `json:"tokens,omitempty"`         // of each rank in moe
	CrossingBytes      int     `json:"crossing_bytes,omitempty"` // that a rank must send to other domains in moe, on average
}

func newRow(bytes int, ns float64, shape kernels.Shape) Row {
	return Row{Bytes: bytes, Microseconds: ns / 1e3, GBps: float64(bytes) / ns, Blocks: shape.Blocks, Threads: shape.Threads}
}

// conclude sets OK and Error from the rows.
func (r *Report) conclude() {
	i := slices.IndexFunc(r.Rows, func(row Row) bool { return row.Wrong > 0 })
	if r.OK = i < 0; r.OK {
		return
	}
	row := r.Rows[i]
	what := cmp.Or(row.Step, r.Name)
	if row.Bytes > 0 {
		what += fmt.Sprint(" of ", env.ByteSize(row.Bytes))
	}
	if !r.AllRanks {
		what += fmt.Sprint(" between rank ", r.First, " and rank ", r.Peer)
	}
	r.Error = fmt.Sprintf("%s left %d wrong bytes", what, row.Wrong)
}

// Title names what was measured.
func (r *Report) Title() string {
	if r.Call != "" {
		return fmt.Sprintf("%s by %s, one way", r.Name, r.Call)
	}
	if r.Executor != "" {
		return fmt.Sprintf("%s (executor: %s)", r.Name, r.Executor)
	}
	return r.Name
}

// Setting says where it was measured.
func (r *Report) Setting() string {
	if r.AllRanks {
		return fmt.Sprintf("%d ranks, the last by %s over %s, on %s", r.Ranks, r.Transport, r.Link, r.DeviceName)
	}
	return fmt.Sprintf("rank %d and rank %d, %s over %s, on %s", r.First, r.Peer, r.Transport, r.Link, r.DeviceName)
}

// Figure plots time and bandwidth against size.
func (r *Report) Figure() plot.Figure {
	figure := plot.Figure{Title: "multipeer " + r.Title(), Subtitle: r.Setting()}
	if !r.OK {
		figure.Title += ": WRONG DATA"
	}
	latency, bandwidth := plot.Panel{Title: "Median time, µs", Log: true}, plot.Panel{Title: "Bandwidth, GB/s"}
	for _, row := range r.Rows {
		figure.Sizes = append(figure.Sizes, env.ByteSize(row.Bytes))
		name := cmp.Or(row.Step, r.Name)
		extend(&latency, name, row.Microseconds)
		extend(&latency, "cold", row.ColdMicroseconds)
		extend(&latency, "inside a kernel", row.KernelMicroseconds)
		extend(&bandwidth, name, row.GBps)
		extend(&bandwidth, "list on the device", row.DeviceListGBps)
		extend(&bandwidth, "one put", row.PutGBps)
		extend(&bandwidth, "memcpy", row.MemcpyGBps)
	}
	figure.Sizes = slices.Compact(figure.Sizes)
	if figure.Panels = []plot.Panel{latency}; bandwidth.Series != nil {
		figure.Panels = append(figure.Panels, bandwidth)
	}
	return figure
}

// extend adds a value to the series of that name, unless the row has none.
func extend(p *plot.Panel, name string, value float64) {
	if value == 0 {
		return
	}
	i := slices.IndexFunc(p.Series, func(s plot.Series) bool { return s.Name == name })
	if i < 0 {
		i, p.Series = len(p.Series), append(p.Series, plot.Series{Name: name})
	}
	p.Series[i].Values = append(p.Series[i].Values, value)
}
