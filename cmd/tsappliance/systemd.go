package main

import (
	"context"

	"go.uber.org/zap"

	"github.com/tsappliance/tsappliance/appliance"
)

// tellSystemd returns when ctx ends.
func tellSystemd(context.Context, *appliance.Appliance, *zap.Logger) {}
