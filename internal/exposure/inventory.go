package exposure

// Inventory is what a source knows beyond what it exposes. It decides what may be deleted.
type Inventory struct {
	// Doubt, unless it is empty, says why any object that is missing may still exist.
	Doubt string
	// IsPartial is set if the source itself has not seen every object.
	IsPartial bool
	// Held says why something is kept whose object is still there, and is not served. Its keys
	// are objects, as in Origin, and the names of Services.
	Held map[string]string
	// Stalled has the objects that are still there and are not served, perhaps by mistake. They keep their Holdings.
	Stalled map[string]bool
	// Rules has how many each of the larger namespaces is served, to be stored. If it is nil, what is stored stands.
	Rules map[string]int
	// Unended holds the files whose last line has no end.
	Unended map[string]bool
}

// Doubt says why the Spec is no proof that an object which it lacks has gone, or returns "".
func (s Spec) Doubt() string {
	switch {
	case s.Inventory.Doubt != "":
		return s.Inventory.Doubt
	case s.Incomplete:
		return "some objects cannot be read"
	}
	for _, p := range s.AllProblems() {
		if p.File != "" && (p.Reason == InvalidManifest || p.Reason == ReloadFailed) {
			return p.File + " has a fault"
		}
	}
	for _, o := range s.Objects {
		if service := o.Address.Service; service != nil && service.Name == "" {
			return "the name that " + o.Origin.Object + " asks for cannot be read"
		}
	}
	return ""
}
