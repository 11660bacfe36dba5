// Package deploy holds the Helm chart and the example manifests, and no code but
// their tests. Those check what the chart renders; e2e/cluster installs it.
package deploy
