// multipeer's device library: all that a kernel needs. nvcc and NVRTC build it for a GPU, and g++
// builds it for the host device.
#pragma once

#include <multipeer/channel.cuh>
#include <multipeer/element.cuh>
#include <multipeer/functor.cuh>
#include <multipeer/group.cuh>
#include <multipeer/handle.cuh>
#include <multipeer/multicast.cuh>
#include <multipeer/packet.cuh>
#include <multipeer/peer.cuh>
#include <multipeer/signal.cuh>
#include <multipeer/status.cuh>
#include <multipeer/target.cuh>
#include <multipeer/window.cuh>
#include <multipeer/words.cuh>
