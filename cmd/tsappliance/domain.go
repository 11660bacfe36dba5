package main

import (
	"github.com/tsappliance/tsappliance/appliance"
	"github.com/tsappliance/tsappliance/internal/exposure"
)

// domainFlags say how the certificate and the records of --domain are kept.
type domainFlags struct{}

func (s *settings) applyDomain(*appliance.Config) error { return nil }

// promised stands, in check, for the certificate that run would get.
func (f certificateFlags) promised() (exposure.Spec, error) { return exposure.Spec{}, nil }
