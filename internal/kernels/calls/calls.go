// Package calls holds the kernels behind package transport's host and stream calls.
package calls

import (
	"embed"
	"errors"
	"structs"

	"github.com/multipeer/multipeer/device"
	"github.com/multipeer/multipeer/internal/builtin"
)

//go:generate ../generate.sh

//go:embed ptx
var ptx embed.FS

// A Path is multipeer::calls::Path.
type Path struct {
	_     structs.HostLayout
	Peer  int32
	First uint32 // channel
}

// Kernels are the loaded kernels. The source documents their parameters.
type Kernels struct {
	Put, Get, Signal, Wait, Consume, Flush, Barrier, Send, Recv, SendRecv *device.Kernel

	module *device.Module
}

// Load loads the kernels. On a GPU that can wait for running ones.
func Load(dev *device.Device) (_ *Kernels, err error) {
	k := &Kernels{}
	if k.module, err = (builtin.Program{PTX: ptx, Host: hostKernels()}).Load(dev); err != nil {
		return nil, err
	}
	for name, kernel := range map[string]**device.Kernel{
		"put": &k.Put, "get": &k.Get, "signal": &k.Signal, "wait": &k.Wait, "consume": &k.Consume,
		"flush": &k.Flush, "barrier": &k.Barrier, "send": &k.Send, "recv": &k.Recv, "send_recv": &k.SendRecv,
	} {
		if *kernel, err = k.module.Kernel("mp_call_" + name); err != nil {
			return nil, errors.Join(err, k.Close())
		}
	}
	return k, nil
}

// Close unloads the kernels.
func (k *Kernels) Close() error { return k.module.Close() }
