package node

import "github.com/tsappliance/tsappliance/internal/tailnet/upstream"

// These are the names by which the files about state use package upstream.
var (
	keepCertificatesInStore, prepareLogs = upstream.KeepCertificatesInStore, upstream.PrepareLogs
	logConfigFile, logFiles              = upstream.LogConfigFile, upstream.LogFiles
)
