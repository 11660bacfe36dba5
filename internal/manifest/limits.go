package manifest

import "fmt"

// These bound the time and memory that objects can cost. docs/manifests.md states them.
const (
	maxObjects = 20_000
	maxVIPs    = 16 // of one object
	// maxRules bounds the paths of one Ingress times its hosts.
	maxRules = 50_000
)

var errTooManyObjects = fmt.Errorf("there are more objects than the limit of %d; leave out those that are not served", maxObjects)
