// Package mnnvl tells which GPUs form one NVLink domain across hosts: multi-node NVLink, as in GB200
// and GB300 racks. Package nvl shares their memory.
package mnnvl

import (
	"encoding/hex"
	"fmt"
	"strings"
)

// A Fabric names an NVLink domain. GPUs can map each other's memory, whatever their hosts, when
// their Fabrics are valid and equal. A clique id alone says nothing: clusters reuse the same ids.
type Fabric struct {
	Cluster ClusterID `json:"cluster"`
	Clique  uint32    `json:"clique"`
}

// Valid reports whether f names a domain. GPUs outside any fabric report an all-zero cluster.
func (f Fabric) Valid() bool { return f.Cluster != ClusterID{} }

func (f Fabric) String() string { return fmt.Sprintf("cluster %s, clique %d", f.Cluster, f.Clique) }

// A ClusterID is the UUID of an NVLink cluster.
type ClusterID [16]byte

// ParseClusterID reads 32 hexadecimal digits, with or without the dashes that nvidia-smi prints.
func ParseClusterID(s string) (ClusterID, error) {
	digits := strings.TrimPrefix(strings.ToLower(strings.TrimSpace(s)), "0x")
	b, err := hex.DecodeString(strings.ReplaceAll(digits, "-", ""))
	if err != nil || len(b) != len(ClusterID{}) {
		return ClusterID{}, fmt.Errorf("cluster %.50q is not a UUID: want 32 hexadecimal digits", s)
	}
	return ClusterID(b), nil
}

func (id ClusterID) String() string { return hex.EncodeToString(id[:]) }

// MarshalText implements [encoding.TextMarshaler].
func (id ClusterID) MarshalText() ([]byte, error) { return []byte(id.String()), nil }

// UnmarshalText implements [encoding.TextUnmarshaler].
func (id *ClusterID) UnmarshalText(text []byte) (err error) {
	*id, err = ParseClusterID(string(text))
	return err
}

// A Mode says whether a rank uses its fabric. The empty Mode means [Auto].
type Mode string

// The modes.
const (
	Auto Mode = "auto" // use the fabric if the GPU has one
	On   Mode = "on"   // a GPU without a fabric is an error
	Off  Mode = "off"  // never use the fabric
)
