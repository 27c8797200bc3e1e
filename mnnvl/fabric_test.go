package mnnvl

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestClusterIDSpellings(t *testing.T) {
	const plain = "000000000000000000000000000000ab"
	for _, text := range []string{plain, "0x" + plain, " 00000000-0000-0000-0000-0000000000AB\n"} {
		id, err := ParseClusterID(text)
		require.NoError(t, err)
		assert.Equal(t, plain, id.String())
		assert.True(t, Fabric{Cluster: id}.Valid())
	}
	for _, text := range []string{"", plain[1:], plain + "00", "g" + plain[1:]} {
		_, err := ParseClusterID(text)
		require.ErrorContains(t, err, "32 hexadecimal digits")
	}
	assert.False(t, Fabric{Clique: 32766}.Valid())
}
