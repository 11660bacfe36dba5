// Package image tests the container image: it builds the Dockerfile with podman
// and runs the result as the documentation tells users to, in a sandbox with no
// link out. It needs root and podman, and no registry.
package image
