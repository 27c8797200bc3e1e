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

// A connection carries one packet each way: the key, then one of these answers.
const (
	answerGranted byte = iota + 1 // the descriptor is attached
	answerUnknown
)

const (
	network      = "unixpacket"
	socketPrefix = "@multipeer-"
	maxKey       = 64
)
