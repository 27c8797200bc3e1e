package collective

// A Plan says how a stream call runs.
type Plan struct {
	// Algorithm is "one step" or "two steps" for packets, "direct" or "staged" within a domain, "one pass" or "two passes"
	// along the rails, or "pairs". A direct call is staged if another member gives other places than this one.
	Algorithm string
	Blocks    int
}

// A method is a Plan's Algorithm.
type method uint32

const (
	inOneStep method = iota + 1
	inTwoSteps
	direct
	staged
	inOnePass
	inTwoPasses
	inPairs
)

var methodNames = [...]string{
	inOneStep: "one step", inTwoSteps: "two steps", direct: "direct", staged: "staged", inOnePass: "one pass", inTwoPasses: "two passes", inPairs: "pairs",
}

// LastPlan returns the plan of the last stream call that this rank has queued, other than one of [Experts].
func (c *Communicator) LastPlan() Plan {
	last := c.last.Load()
	return Plan{Algorithm: methodNames[last>>16], Blocks: int(uint16(last))}
}

func (c *Communicator) notePlan(m method, blocks int) { c.last.Store(uint32(m)<<16 | uint32(blocks)) }

func (c *Communicator) methodOf(work *task, dst, src Place) method {
	across := c.model.domains > 1
	switch {
	case across && work.Call == allToAll:
		return inPairs
	case across && work.Algorithm == twoSteps:
		return inTwoPasses
	case across:
		return inOnePass
	case work.Algorithm == oneStep || work.Call == barrier:
		return inOneStep
	case work.Algorithm == twoSteps:
		return inTwoSteps
	case c.offersBuffers(work, dst, src):
		return direct
	}
	return staged
}

// offersBuffers follows offer_buffers in multipeer/collective/direct.cuh.
func (c *Communicator) offersBuffers(work *task, dst, src Place) bool {
	writes := work.Call != reduceScatter && work.Call != gather && work.Call != reduce
	reads := !writes || work.Call == allReduce
	return (work.Call != reduce || work.Algorithm == rootReads) && work.Op != scaledSum && (work.Call != allToAll || dst.ptr() != src.ptr()) &&
		(!reads || src.Window != nil && c.arg.Traits&readsMates != 0) && (!writes || dst.Window != nil)
}

func (c *Communicator) unevenMethod(dst Place) method {
	switch {
	case c.model.domains > 1:
		return inPairs
	case dst.Window != nil:
		return direct
	}
	return staged
}
