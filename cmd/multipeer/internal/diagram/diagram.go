// Package diagram draws a machine as SVG: NUMA nodes side by side, each a tree of PCIe switches, NICs
// and GPUs, with the NVLinks below them.
package diagram

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/multipeer/multipeer/cmd/multipeer/internal/ui"
	"github.com/multipeer/multipeer/internal/errmsg"
	"github.com/multipeer/multipeer/topology"
)

// What a drawing leaves out, to stay readable.
const (
	maxSwitchDepth = 4
	maxUnknown     = 256
	stackSize      = 4 // NICs in one column
)

// Sizes, in pixels.
const (
	margin     = 20
	gap        = 12
	top        = 48 // below the title
	levelStep  = 68
	hubWidth   = 112 // of a CPU or a switch
	hubHeight  = 38
	gpuWidth   = 112
	gpuHeight  = 58
	tileHeight = 34
	tileStep   = tileHeight + 8
	stem       = 10 // from a stack's wire to its tiles
	minWidth   = 640
)

type drawing struct {
	canvas
	m         *topology.Machine
	tileWidth int
	leafY     int
	gpuX      []int // the centre of each GPU
}

// SVG draws a machine.
func SVG(m *topology.Machine) []byte {
	root := buildTree(m)
	d := &drawing{m: m, tileWidth: 92, leafY: top + gap + root.depth()*levelStep, gpuX: make([]int, len(m.GPUs))}
	for _, nic := range m.NICs {
		d.tileWidth = min(max(d.tileWidth, nameFont.width(errmsg.Printable(nic.String()))+8), 180)
	}
	bottom := d.leafY + max(gpuHeight, root.tallestStack()*tileStep-8) + gap
	x := margin
	for _, node := range root.branches {
		d.measure(node, x+gap)
		d.box(x, top, node.width+2*gap, bottom-top, nodePaint)
		d.drawBranch(node, top+gap, cpuPaint)
		x += node.width + 3*gap
	}
	if len(root.branches) == 0 {
		bottom = top
	}
	width := max(x-gap+margin, minWidth)
	bottom = d.drawLegend(d.drawNVLinks(bottom)+2*gap, width)
	d.label(margin, margin+12, width-2*margin, titleFont, Summary(m))

	return fmt.Appendf(nil, `<svg xmlns="http://www.w3.org/2000/svg" width="%[1]d" height="%[2]d" viewBox="0 0 %[1]d %[2]d" font-family="Helvetica, Arial, sans-serif">
<rect width="%[1]d" height="%[2]d" fill="#ffffff"/>
%[3]s</svg>
`, width, bottom+margin, d.Bytes())
}

// Summary describes a machine in a line.
func Summary(m *topology.Machine) string {
	parts := []string{ui.Count(len(m.GPUs), "GPU"), ui.Count(len(m.NICs), "NIC")}
	pairs := len(m.GPUs) * (len(m.GPUs) - 1) / 2
	switch linked := len(linkedPairs(m)); {
	case m.NVLinkFullMesh:
		parts = append(parts, "NVLink between all GPUs")
	case linked > 0:
		parts = append(parts, fmt.Sprintf("NVLink between %d of %d pairs of GPUs", linked, pairs))
	case pairs > 0:
		parts = append(parts, "no NVLink shown")
	}
	return strings.Join(parts, ", ")
}

// measure places a branch from x on: its switches, then its GPUs, then its stacks of tiles.
func (d *drawing) measure(b *branch, x int) {
	b.x = x
	for _, c := range b.branches {
		d.measure(c, x)
		x += c.width + gap
	}
	stacks := (len(b.tiles) + stackSize - 1) / stackSize
	x += len(b.gpus)*(gpuWidth+gap) + stacks*(stem+d.tileWidth+gap)
	b.width = max(x-gap-b.x, hubWidth)
}

func (d *drawing) drawBranch(b *branch, y int, p paint) {
	centre, busY := b.x+b.width/2, y+(hubHeight+levelStep)/2
	wire := func(x, toY int) { d.path(wireInk, 1.5, "M%d %dV%dH%dV%d", centre, y+hubHeight, busY, x, toY) }
	if b.unknown { // Each wire ends in the open.
		p, wire = idlePaint, func(x, toY int) { d.path(wireInk, 1.5, "M%d %dV%d", x, busY, toY) }
	}

	x := b.x
	for _, c := range b.branches {
		wire(c.x+c.width/2, y+levelStep)
		d.drawBranch(c, y+levelStep, switchPaint)
		x += c.width + gap
	}
	for _, gpu := range b.gpus {
		d.gpuX[gpu] = x + gpuWidth/2
		wire(d.gpuX[gpu], d.leafY)
		d.drawGPU(gpu)
		x += gpuWidth + gap
	}
	for stack := range slices.Chunk(b.tiles, stackSize) {
		wire(x, d.leafY+(len(stack)-1)*tileStep+tileHeight/2)
		for i, c := range stack {
			cardY := d.leafY + i*tileStep
			d.path(wireInk, 1.5, "M%d %dh%d", x, cardY+tileHeight/2, stem)
			d.drawTile(x+stem, cardY, d.tileWidth, tileHeight, c)
		}
		x += stem + d.tileWidth + gap
	}

	width := min(max(hubWidth, detailFont.width(b.detail)+gap), b.width, 2*hubWidth)
	d.drawTile(centre-width/2, y, width, hubHeight, tile{b.name, b.detail, p})
}

func (d *drawing) drawTile(x, y, width, height int, c tile) {
	d.box(x, y, width, height, c.paint)
	baseline := y + height/2 - 2
	if c.detail == "" {
		baseline += 6
	}
	d.label(x+width/2, baseline, width-4, nameFont, c.name)
	d.label(x+width/2, baseline+13, width-4, detailFont, c.detail)
}

func (d *drawing) drawGPU(i int) {
	gpu, x := d.m.GPUs[i], d.gpuX[i]
	d.box(x-gpuWidth/2, d.leafY, gpuWidth, gpuHeight, gpuPaint)
	nic, nicFont := "no RDMA NIC", detailFont
	if n := d.m.NICOf(gpu); n >= 0 {
		nic, nicFont = fmt.Sprintf("%s, %s", d.m.NICs[n].String(), d.m.NICPaths[i][n]), detailFont.in(nicPaint.stroke)
	}
	y := d.leafY + 26
	if detail := cmp.Or(strings.TrimPrefix(gpu.Name, "NVIDIA "), gpu.BusID); detail != "" {
		d.label(x, y+8, gpuWidth-4, detailFont, detail)
		d.label(x, y-7, gpuWidth-4, nameFont, fmt.Sprint("GPU ", gpu.Index))
		d.label(x, y+22, gpuWidth-4, nicFont, nic)
		return
	}
	d.label(x, y, gpuWidth-4, nameFont, fmt.Sprint("GPU ", gpu.Index))
	d.label(x, y+16, gpuWidth-4, nicFont, nic)
}

// drawLegend returns the bottom of the legend.
func (d *drawing) drawLegend(y, width int) int {
	x := margin
	entry := func(text string, sample func()) {
		sample()
		d.label(x+26, y+11, width, noteFont, text)
		x += 26 + noteFont.width(text) + gap
	}
	entry("PCIe", func() { d.path(wireInk, 1.5, "M%d %dh20", x, y+7) })
	entry("NVLink", func() { d.path(nvlinkPaint.stroke, 2.5, "M%d %dh20", x, y+7) })
	entry("NIC chosen for a GPU", func() { d.box(x, y, 20, 14, nicPaint) })
	entry("not chosen", func() { d.box(x, y, 20, 14, idlePaint) })
	return y + 14
}
