// Package bench compares both engines with stock tailscaled, side by side in network
// namespaces. It has only benchmarks; `make bench` runs them, as root.
package bench
