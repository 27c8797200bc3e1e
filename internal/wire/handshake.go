package wire

import (
	"crypto/ecdh"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"io"
	"net"
	"strings"

	"github.com/flynn/noise"
)

// Each end starts with one of these openings, which are equally long. Every release starts its own with
// magic, so magic and then anything else is a release with another handshake.
const (
	magic           = "multipeer\r\n\x00"
	dialerOpening   = magic + "noise, from a dialer"
	askerOpening    = magic + "noise, has no secret" // see Ask
	listenerOpening = magic + "noise, from listener"
)

var (
	// ErrForeign reports that something other than multipeer answered.
	ErrForeign = errors.New("what listens there is not multipeer")
	// ErrRefused reports that the other end has another secret.
	ErrRefused = errors.New("what listens there has another secret")
	// ErrVersion reports that the other end is a release of multipeer with another handshake.
	ErrVersion = errors.New("what listens there is another version of multipeer; run one version on all ranks")
)

// NewSecret returns 128 random bits.
func NewSecret() (secret [16]byte) {
	rand.Read(secret[:])
	return secret
}

// newHandshake starts Noise_NNpsk0_25519_AESGCM_SHA256. In that pattern the dialer uses the secret first, so
// a caller without the secret gets nothing against which to test guesses of it.
func newHandshake(opening string, secret []byte, dialer bool) (*noise.HandshakeState, error) {
	key := sha256.Sum256(secret)
	return noise.NewHandshakeState(noise.Config{
		CipherSuite: noise.NewCipherSuite(&x25519{DHFunc: noise.DH25519}, noise.CipherAESGCM, noise.HashSHA256),
		Pattern:     noise.HandshakeNN, PresharedKey: key[:], PresharedKeyPlacement: 0,
		Prologue: []byte(opening), Initiator: dialer,
	})
}

// x25519 is [noise.DH25519] for one handshake, at half the cost: it keeps the key that it has made, whereas
// that function derives the public key again in each call. A job of n ranks makes about n log n handshakes.
type x25519 struct {
	noise.DHFunc
	key *ecdh.PrivateKey
}

func (x *x25519) GenerateKeypair(random io.Reader) (pair noise.DHKey, err error) {
	if x.key, err = ecdh.X25519().GenerateKey(random); err != nil {
		return pair, err
	}
	return noise.DHKey{Private: x.key.Bytes(), Public: x.key.PublicKey().Bytes()}, nil
}

func (x *x25519) DH(_, public []byte) ([]byte, error) {
	theirs, err := ecdh.X25519().NewPublicKey(public)
	if err != nil {
		return nil, err
	}
	return x.key.ECDH(theirs)
}

func readOpening(r io.Reader) (string, error) {
	buf := make([]byte, len(listenerOpening))
	if _, err := io.ReadFull(r, buf); err != nil {
		return "", err
	}
	switch opening := string(buf); {
	case opening == dialerOpening, opening == askerOpening, opening == listenerOpening:
		return opening, nil
	case strings.HasPrefix(opening, magic):
		return "", ErrVersion
	}
	return "", ErrForeign
}

// writeOpening sends an end's opening and its message of the handshake. An empty message is a refusal.
func writeOpening(w io.Writer, opening string, message []byte) error {
	_, err := w.Write(append(appendLength([]byte(opening), len(message)), message...))
	return err
}

// dialerHandshake runs the dialer's side of the handshake.
func dialerHandshake(raw net.Conn, opening string, secret []byte) (*Conn, error) {
	handshake, err := newHandshake(opening, secret, true)
	if err != nil {
		return nil, err
	}
	message, _, _, err := handshake.WriteMessage(nil, nil)
	if err != nil {
		return nil, err
	}
	if err := writeOpening(raw, opening, message); err != nil {
		return nil, err
	}
	if theirs, err := readOpening(raw); err != nil {
		return nil, err
	} else if theirs != listenerOpening {
		return nil, ErrForeign // an echo service, or TCP's connection of a port to itself
	}
	if message, err = readFrame(raw, maxHello); err != nil {
		return nil, err
	}
	c := &Conn{raw: raw}
	if _, c.out, c.in, err = handshake.ReadMessage(nil, message); err != nil {
		return nil, ErrRefused
	}
	return c, nil
}

// listenerHandshake runs the listener's side of the handshake. It returns [ErrRefused] or [ErrVersion] for a
// multipeer process that cannot be admitted, and has then sent nothing.
func listenerHandshake(raw net.Conn, secrets [][]byte) (a Arrival, asks bool, err error) {
	opening, err := readOpening(raw)
	if err != nil {
		return a, false, err
	}
	if asks = opening == askerOpening; asks {
		secrets = [][]byte{nil}
	}
	message, err := readFrame(raw, maxHello)
	if err != nil {
		return a, false, err
	}
	for i, secret := range secrets {
		handshake, err := newHandshake(opening, secret, false)
		if err != nil {
			return a, false, err
		}
		if _, _, _, err := handshake.ReadMessage(nil, message); err != nil {
			continue
		}
		c := &Conn{raw: raw}
		if message, c.in, c.out, err = handshake.WriteMessage(nil, nil); err != nil {
			return a, false, err
		}
		return Arrival{Conn: c, Secret: i}, asks, writeOpening(raw, listenerOpening, message)
	}
	return a, false, ErrRefused
}
