package transport

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
)

func TestAnExcusedStepDoesNotCountAgainstClose(t *testing.T) {
	for rest, ends := range map[time.Duration]bool{8 * time.Second: true, 10 * time.Second: false} {
		synctest.Test(t, func(t *testing.T) {
			p := newReleaseProgress()
			go func() {
				defer close(p.done)
				time.Sleep(time.Second)
				p.excused(func() { time.Sleep(time.Minute) })
				time.Sleep(rest)
			}()
			require.Equal(t, ends, p.await(10*time.Second))
			<-p.done
		})
	}
}
