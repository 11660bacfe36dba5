// Package e2e tests the built binary as its users meet it: unprivileged, with
// stock tailscaled as the client and backends that only it can reach. The tests
// need Linux and root, and skip otherwise. -short leaves out the one that lasts
// a minute, and TSAPPLIANCE_TEST_RACE=1 builds the binary with the race detector.
package e2e
