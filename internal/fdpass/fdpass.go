// Package fdpass hands file descriptors to other processes of the same user on one host.
//
// The owner offers a descriptor on its [Server] and sends the resulting [Ticket] to its peers by
// any means; a peer redeems it with [Fetch]. The server is a [usersocket]'s, so containers that do
// not share a network namespace cannot pass descriptors.
package fdpass

// A Ticket names one offered descriptor.
type Ticket struct {
	Socket string `json:"socket"`
	Key    string `json:"key"`
}

// The fetching end sends the key and shuts its side. The server sends one of these answers and hangs up.
const (
	answerGranted byte = iota + 1 // the descriptor is attached
	answerUnknown
)

const (
	socketPrefix = "@multipeer-"
	maxKey       = 64
)
