package transport

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
)

func TestAnExcusedStepDoesNotCountAgainstClose(t *testing.T) {
	for _, c := range []struct{ patience, rest, closeTakes time.Duration }{
		{time.Hour, 8 * time.Second, 69 * time.Second},
		{time.Hour, time.Hour, 70 * time.Second},
		{21 * time.Second, time.Hour, 30 * time.Second},
	} {
		synctest.Test(t, func(t *testing.T) {
			patience, hurry := context.WithTimeout(t.Context(), c.patience)
			defer hurry()
			p, start := newReleaseProgress(), time.Now()
			go func() {
				defer close(p.done)
				time.Sleep(time.Second)
				p.excuse(patience, func() { time.Sleep(time.Minute) })
				time.Sleep(c.rest)
			}()
			ended := p.await(10 * time.Second)
			require.Equal(t, c.rest < time.Hour, ended)
			require.Equal(t, c.closeTakes, time.Since(start))
			if !ended {
				require.False(t, p.await(10*time.Second))
				require.Equal(t, c.closeTakes+10*time.Second, time.Since(start), "a later Close has its own limit")
			}
			<-p.done
		})
	}
}
