package main

import "github.com/tsappliance/tsappliance/appliance"

type hostFlags struct{}

func (s *settings) applyHost(*appliance.Config) error { return nil }
