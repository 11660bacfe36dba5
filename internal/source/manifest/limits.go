package manifest

import "github.com/tsappliance/tsappliance/internal/exposure"

// These bound the time and memory that objects can cost. docs/manifests.md states them.
const (
	maxObjects      = 20_000
	maxVIPs         = 16   // of one object
	maxListeners    = 64   // of one Gateway
	maxAllListeners = 1024 // with those of its ListenerSets
	maxRetries      = 16
	maxSecrets      = 256  // that one object names
	maxTagsText     = 1024 // bytes of one object's tags, which are stored
	maxPattern      = 1024 // bytes
	// maxObjectRules bounds one object, as weight.go counts.
	maxObjectRules = 10_000
	// DefaultMaxRules bounds all objects together.
	DefaultMaxRules = 50_000
)

// RulesWithin returns how many rules take a quarter of some bytes of memory, or of an unknown amount if that is 0.
func RulesWithin(memory int64) int {
	const bytesPerRule = 3500 // during an edit, when the Specs and Plans of before and after are all there
	if memory == 0 {
		return DefaultMaxRules
	}
	return int(min(max(memory/4/bytesPerRule, maxObjectRules), DefaultMaxRules))
}

var errTooManyObjects = exposure.Mistakef("there are more objects than the limit of %d", maxObjects).
	Cure("leave out those that are not served")
