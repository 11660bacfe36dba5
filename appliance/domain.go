package appliance

// Domain is the user's own, for which the appliance keeps a certificate and records.
type Domain struct{}
