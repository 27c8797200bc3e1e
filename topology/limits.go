package topology

// Limits on input, all far above real use.
const (
	maxRanks    = 1 << 20 // in a job
	maxGPUs     = 256     // in a machine
	maxNICs     = 256     // ports in a machine
	maxElements = 1 << 15 // in an XML file
	maxDepth    = 64      // nesting of XML and JSON
)
