// Package textfile reads text as people save and paste it, and makes such text safe to print.
package textfile

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"regexp"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf16"
	"unicode/utf8"
)

// MaxSize is the most bytes that [Read] accepts.
const MaxSize = 16 << 20

// Read returns the text in r as UTF-8 with "\n" line ends, and without byte order marks or terminal
// escapes. It accepts UTF-8, UTF-16 and Latin-1, and stops reading one byte past [MaxSize].
func Read(r io.Reader) (string, error) {
	data, err := io.ReadAll(io.LimitReader(r, MaxSize+1))
	if err != nil {
		return "", err
	}
	if len(data) > MaxSize {
		return "", fmt.Errorf("the input is larger than the limit of %d MiB", MaxSize>>20)
	}
	text := strings.TrimRight(decode(data), "\x00\x1a") // padding, and the end mark of DOS
	// A serial console leaves a stray zero here and there; compressed data has one in 256 bytes.
	if zeros := strings.Count(text, "\x00"); zeros > 1+len(text)/512 {
		return "", errors.New("the input is binary, not text; unpack it first if it is compressed")
	}
	text = plain.Replace(text)
	if strings.ContainsRune(text, '\x1b') {
		text = escape.ReplaceAllString(text, "")
	}
	if strings.TrimSpace(text) == "" {
		return "", errors.New("the input is empty")
	}
	return text, nil
}

var (
	escape = regexp.MustCompile(`\x1b(\[[0-9;?]*[ -/]*[@-~]|\([A-Z0-9]|\][^\a\x1b\n]*\a)`)
	plain  = strings.NewReplacer("\r\r\n", "\n", "\r\n", "\n", "\r", "\n", "\x00", "", "\ufeff", "", "\u200b", "", "\u00a0", " ")
)

func decode(data []byte) string {
	if order := utf16Order(data); order != nil {
		units := make([]uint16, len(data)/2)
		for i := range units {
			units[i] = order.Uint16(data[2*i:])
		}
		return string(utf16.Decode(units))
	}
	if utf8.Valid(data) {
		return string(data)
	}
	// Each stray byte is read as Latin-1, which keeps whatever is valid around it.
	text := make([]byte, 0, len(data))
	for len(data) > 0 {
		r, size := utf8.DecodeRune(data)
		if size == 1 {
			r = rune(data[0])
		}
		text, data = utf8.AppendRune(text, r), data[size:]
	}
	return string(text)
}

// utf16Order recognises UTF-16 by its mark, or else by the zero bytes of two leading ASCII letters.
func utf16Order(data []byte) binary.ByteOrder {
	switch {
	case bytes.HasPrefix(data, []byte{0xff, 0xfe}):
		return binary.LittleEndian
	case bytes.HasPrefix(data, []byte{0xfe, 0xff}):
		return binary.BigEndian
	case len(data) < 4:
		return nil
	case data[0] != 0 && data[1] == 0 && data[2] != 0 && data[3] == 0:
		return binary.LittleEndian
	case data[0] == 0 && data[1] != 0 && data[2] == 0 && data[3] != 0:
		return binary.BigEndian
	}
	return nil
}

// Printable returns text with each character that could steer a terminal spelled as its Go escape.
func Printable(text string) string {
	unsafe := func(r rune) bool { return !unicode.IsPrint(r) }
	if !strings.ContainsFunc(text, unsafe) {
		return text
	}
	var b strings.Builder
	for _, r := range text {
		if unsafe(r) {
			b.WriteString(strings.Trim(strconv.QuoteRune(r), "'"))
		} else {
			b.WriteRune(r)
		}
	}
	return b.String()
}
