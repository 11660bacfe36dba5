// Package cluster tests the Helm chart and the container image together, on a
// real Kubernetes cluster of one node in a sandbox with no link out. It needs
// root, podman, containerd, the CNI plugins and the Kubernetes programs, and no
// registry. The cluster has no DNS.
package cluster
