// Package bench compares both engines with stock tailscaled, side by side in network
// namespaces. `make bench` runs its benchmarks, as root; its tests are of the benchmarks' own parts.
package bench
