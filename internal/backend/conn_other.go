//go:build !linux

package backend

import "net"

// sendState leaves the send queue to the kernel.
func sendState(*net.TCPConn) sending { return sending{} }
