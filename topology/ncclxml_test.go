package topology

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const hintFile = `<system version="1"><cpu numaid="0">
  <pci busid="ffff:ff:01.0" class="0x060400">
    <pci busid="0001:00:00.0" class="0x030200"/><pci busid="0101:00:00.0" class="0x020700"/>
  </pci>
  <pci busid="ffff:ff:01.0" class="0x060400">
    <pci busid="0002:00:00.0" class="0x030200" vendor="0x10DE"/><pci busid="0102:00:00.0" class="0x020000"/>
  </pci>
  <pci busid="0000:03:00.0" class="0x030000" vendor="0x1a03"/>
</cpu></system>`

func TestXML(t *testing.T) {
	m := mustRead(t, sample(t, "bridged.xml"))
	assert.Equal(t, "[[X NV12 SYS SYS] [NV12 X SYS SYS] [SYS SYS X NV12] [SYS SYS NV12 X]]", fmt.Sprint(m.Links))
	assert.Equal(t, "[[PIX PIX PHB SYS] [PIX PIX PHB SYS] [SYS SYS SYS PXB] [SYS SYS SYS PXB]]", fmt.Sprint(m.NICPaths))
	assert.False(t, m.NVLinkFullMesh)
	assert.Empty(t, m.Warnings)
	var places []string
	for _, gpu := range m.GPUs {
		places = append(places, fmt.Sprint(gpu.BusID, " ", gpu.CPUs, " ", gpu.NUMA, gpu.PCIeGen, gpu.PCIeWidth))
	}
	assert.Equal(t, []string{"0000:14:00.0 0-31 0 4 16", "0000:13:00.0 0-31 0 4 16", "0000:8a:00.0 32-63 1 3 8", "0000:8b:00.0 32-63 1 4 16"}, places)
	assert.Equal(t, []any{"mlx5_1", 4, 200.0}, []any{m.NICs[1].String(), m.NICs[1].PCIeGen, m.NICs[1].Gbps})
	assert.NotEmpty(t, m.NICs[2].Unusable, "eth0 is no RDMA NIC")

	twoPorts := mustRead(t, strings.Replace(sample(t, "bridged.xml"), "mlx5_1", "mlx5_0", 1))
	assert.Equal(t, "mlx5_0 mlx5_0:2 mlx5_2 mlx5_2", chosen(twoPorts))
}

func TestXMLAsPeoplePasteIt(t *testing.T) {
	clean := sample(t, "bridged.xml")
	want := mustRead(t, clean)
	for name, text := range map[string]string{
		"a declaration": utf16Of("\ufeff<?xml version=\"1.0\" encoding=\"UTF-16\"?>\r\n" + clean),
		"a comment":     "<!-- a <system> of four -->\n" + clean,
		"a bug report":  "a < b & GPU0 GPU1 hang\n$ cat topo.xml\n```xml\n" + clean + "```\n<details>",
		"prose before":  "The <system> below hangs.\n" + clean,
		"prose after":   clean + "That <system> hangs.\n",
		"a bare tag":    "It starts with <system>\n" + clean,
		"a quoted pair": "Between <system> and </system>:\n" + clean,
		"a quoted part": "My <system version=\"1\"> has a <cpu numaid=\"0\">.\n" + clean,
		"a log":         "reading <system>\n" + replace(clean, `(?m)^`, "[0] "),
		"one line":      replace(clean, `\n\s*`, ""),
		"apostrophes":   strings.ReplaceAll(clean, `"`, "'"),
		"new elements":  strings.ReplaceAll(clean, "</gpu>", `<c2c count="5"/></gpu>`),
	} {
		assert.Equal(t, want, mustRead(t, text), name)
	}
}

func TestOnlyARealSystemIsToldOf(t *testing.T) {
	clean := sample(t, "bridged.xml")
	start, _, _ := strings.Cut(clean, "<net")
	for _, text := range []string{clean + hintFile, start + clean} {
		m := mustRead(t, text)
		assert.Len(t, m.GPUs, 4)
		assert.Equal(t, []string{"the input holds another <system>, which is ignored"}, m.Warnings)
	}
	const prose = "No <system> was dumped.\n"
	assert.Empty(t, mustRead(t, prose+twoGPUs).Warnings)
	assert.Contains(t, mustRead(t, twoGPUs+"\n"+clean).Warnings, "the input also holds NCCL XML, which is ignored")

	_, err := read(prose + "GPU0 GPU1\nGPU0 X NV1\n")
	require.Error(t, err)
	assert.NotContains(t, err.Error(), "XML")
}

func TestXMLLinks(t *testing.T) {
	clean := sample(t, "bridged.xml")
	links := func(with string) *Machine { return mustRead(t, replace(clean, `<nvlink [^>]*>`, with)) }

	m := links(`<nvlink target="fffffff:ff:ff.0" count="18"/>`)
	assert.True(t, m.NVLinkFullMesh)
	assert.Equal(t, "[NV18 NV18 NV18 X]", fmt.Sprint(m.Links[3]))

	m = links(`<nvlink target="0000:c1:00.0" count="2" tclass="0x068000"/><nvlink target="0000:c2:00.0" count="4" tclass="0x068000"/>`)
	assert.Equal(t, Path("NV6"), m.Links[0][3])

	m = links(`<nvlink target="0000:ee:00.0" count="2" tclass="0x030200"/>`)
	assert.Equal(t, "[X PIX SYS SYS]", fmt.Sprint(m.Links[0]), "a link to a GPU that the dump left out")

	m = mustRead(t, replace(clean, `(?s)busid="([^"]*)"([^>]*>\s*<gpu[^>]*><nvlink target=)"[^"]*"`, `busid="$1"$2"$1"`))
	assert.Equal(t, "[X PIX SYS SYS]", fmt.Sprint(m.Links[0]))
	require.Len(t, m.Warnings, 1)
	assert.Contains(t, m.Warnings[0], "point at the GPU itself")
}

func TestAnInterfaceUnderEveryCPUIsOneAndUnderNone(t *testing.T) {
	m := mustRead(t, strings.ReplaceAll(sample(t, "bridged.xml"), "</cpu>", `<nic><net name="tunl0" dev="9" port="0"/></nic></cpu>`))
	var found []string
	for _, nic := range m.NICs {
		found = append(found, fmt.Sprint(nic, " ", nic.NUMA))
	}
	assert.Equal(t, []string{"mlx5_0 0", "mlx5_1 0", "eth0 0", "tunl0 -1", "mlx5_2 1"}, found)
}

func TestHintFiles(t *testing.T) {
	m := mustRead(t, hintFile)
	assert.Equal(t, "[[X PHB] [PHB X]]", fmt.Sprint(m.Links), "two switches, though of one bus id; and a board's VGA is no GPU")
	assert.Equal(t, "0101:00:00.0 0102:00:00.0", chosen(m))
	assert.Contains(t, m.Warnings[0], "hint file")

	m = mustRead(t, replace(hintFile, ` class="\w+"`, ""))
	assert.Equal(t, []GPU{}, m.GPUs)
	assert.Len(t, m.Unknown, 5)
	assert.Contains(t, m.Warnings[0], "lists no GPU")
}

func TestBadXML(t *testing.T) {
	clean := sample(t, "bridged.xml")
	start, _, _ := strings.Cut(clean, "<net")
	for _, c := range [][2]string{
		{"title\n" + start, "line 13: the XML is cut short inside the <nic> of line 12"},
		{"a <system>\n" + start, "line 13: the XML is cut short inside the <nic> of line 12"},
		{strings.Replace(clean, "</gpu>", "", 1), "line 6: not valid XML"},
		{strings.Replace(clean, `count="12"`, `count="-1"`, 1), `line 5: <nvlink> has count "-1"`},
		{"<system>" + strings.Repeat("<pci>", 1<<20), "deeper than the limit of 64"},
		{"<system>" + strings.Repeat("<pci/>", 1<<20), "more than the limit"},
		{"<system>" + strings.Repeat("<gpu/>", 257) + "</system>", "the limits are 256"},
		{`<!DOCTYPE system [<!ENTITY a "b">]><system a="&a;"/>`, "not valid XML"},
		{`<graphs version="1"><graph id="0"/></graphs>`, "NCCL graph file"},
	} {
		_, err := read(c[0])
		assert.ErrorContains(t, err, c[1])
	}
}
