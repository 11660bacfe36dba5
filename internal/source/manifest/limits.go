package manifest

import "github.com/tsappliance/tsappliance/internal/exposure"

// These bound the time and memory that objects can cost. docs/manifests.md states them.
const (
	maxObjects   = 20_000
	maxVIPs      = 16 // of one object
	maxListeners = 64 // of one Gateway
	// maxRules bounds the paths of one Ingress or route times its hosts.
	maxRules = 50_000
)

var errTooManyObjects = exposure.Mistakef("there are more objects than the limit of %d", maxObjects).
	Cure("leave out those that are not served")
