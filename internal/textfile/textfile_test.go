package textfile

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestRead(t *testing.T) {
	for _, saved := range []string{
		"ab é\n",
		"\ufeffab\u00a0é\r\n",
		"ab \xe9\r",
		"\xff\xfea\x00b\x00 \x00\xe9\x00\n\x00",
		"\xfe\xff\x00a\x00b\x00 \x00\xe9\x00\n",
		"a\x00b\x00 \x00\xe9\x00\n\x00",
		"\x1b]0;title\a\x1b[4mab\x1b(B\x1b[0m é\n\x1a",
		"ab \x00é\n",
	} {
		text, err := Read(strings.NewReader(saved))
		require.NoError(t, err, "%q", saved)
		assert.Equal(t, "ab é\n", text, "%q", saved)
	}
}

func TestRefusals(t *testing.T) {
	for saved, want := range map[string]string{"\ufeff\n": "empty", "\x1f\x8b\x08\x00\x00\x00\x00\x03": "binary", strings.Repeat("a", MaxSize+1): "16 MiB"} {
		_, err := Read(strings.NewReader(saved))
		require.ErrorContains(t, err, want)
	}
	_, err := Read(strings.NewReader(strings.Repeat("a", MaxSize)))
	assert.NoError(t, err)
}

func TestPrintable(t *testing.T) {
	assert.Equal(t, `né\x1b[2J\n\u202e'`, Printable("né\x1b[2J\n\u202e'"))
}
