package bench

import (
	"fmt"

	"github.com/multipeer/multipeer/device"
	"github.com/multipeer/multipeer/internal/bytesize"
	"github.com/multipeer/multipeer/internal/kernels"
	"github.com/multipeer/multipeer/internal/plot"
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
	Peer       int                   `json:"peer"` // of rank 0
	Transport  topology.Transport    `json:"transport"`
	Link       topology.Link         `json:"link"`
	Executor   topology.ExecutorKind `json:"executor,omitempty"` // of atomic
	Rows       []Row                 `json:"rows"`

	Everyone bool `json:"everyone,omitempty"` // all ranks took part, and the one row has no size
}

// Row is the outcome for one size.
type Row struct {
	Bytes        int     `json:"bytes"`
	Microseconds float64 `json:"us"`    // of one call in the median sample; of half a round trip in pingpong
	GBps         float64 `json:"gbps"`  // 10^9 payload bytes a second
	Wrong        int64   `json:"wrong"` // bytes
	Blocks       int     `json:"blocks"`
	Threads      int     `json:"threads"`
	MemcpyGBps   float64 `json:"memcpy_gbps,omitempty"` // beside put: the device's own copy

	ColdMicroseconds float64  `json:"cold_us,omitempty"` // of half a round trip after Options.Cold
	Startup          *Startup `json:"startup,omitempty"` // of the slowest rank
}

func newRow(bytes int, ns float64, shape kernels.Shape) Row {
	return Row{Bytes: bytes, Microseconds: ns / 1e3, GBps: float64(bytes) / ns, Blocks: shape.Blocks, Threads: shape.Threads}
}

func (r *Report) judge() {
	for _, row := range r.Rows {
		if row.Wrong > 0 && r.Everyone {
			r.Error = fmt.Sprintf("%s left %d wrong bytes", r.Name, row.Wrong)
			return
		}
		if row.Wrong > 0 {
			r.Error = fmt.Sprintf("%s of %v between rank 0 and rank %d left %d wrong bytes", r.Name, bytesize.Size(row.Bytes), r.Peer, row.Wrong)
			return
		}
	}
	r.OK = true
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
	if r.Everyone {
		return fmt.Sprintf("%d ranks, the last by %s over %s, on %s", r.Ranks, r.Transport, r.Link, r.DeviceName)
	}
	return fmt.Sprintf("rank 0 and rank %d, %s over %s, on %s", r.Peer, r.Transport, r.Link, r.DeviceName)
}

// Figure plots time and bandwidth against size.
func (r *Report) Figure() plot.Figure {
	figure := plot.Figure{Title: "multipeer " + r.Title(), Subtitle: r.Setting()}
	if !r.OK {
		figure.Title += ": WRONG DATA"
	}
	times, rates, memcpy := plot.Series{Name: r.Name}, plot.Series{Name: r.Name}, plot.Series{Name: "memcpy"}
	cold := plot.Series{Name: "cold"}
	for _, row := range r.Rows {
		cold.Values = append(cold.Values, row.ColdMicroseconds)
		figure.Sizes = append(figure.Sizes, bytesize.Size(row.Bytes))
		times.Values = append(times.Values, row.Microseconds)
		rates.Values = append(rates.Values, row.GBps)
		memcpy.Values = append(memcpy.Values, row.MemcpyGBps)
	}
	bandwidth := plot.Panel{Title: "Bandwidth, GB/s", Series: []plot.Series{rates}}
	if r.HasMemcpy() {
		bandwidth.Series = append(bandwidth.Series, memcpy)
	}
	latency := plot.Panel{Title: "Median time, µs", Log: true, Series: []plot.Series{times}}
	if r.HasCold() {
		latency.Series = append(latency.Series, cold)
	}
	if figure.Panels = []plot.Panel{latency}; !r.Everyone {
		figure.Panels = append(figure.Panels, bandwidth)
	}
	return figure
}

// HasCold reports whether the rows carry a time after silence.
func (r *Report) HasCold() bool { return r.Rows[0].ColdMicroseconds > 0 }

// HasMemcpy reports whether the rows carry the device's own copy rate.
func (r *Report) HasMemcpy() bool { return r.Rows[0].MemcpyGBps > 0 }
