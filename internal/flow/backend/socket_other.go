//go:build !linux

package backend

import "syscall"

// Off Linux, buffers and the send queue are left to the kernel.

func canResumeTuning() bool { return false }

func (socket) prepare(int)               {}
func (socket) setBuffer(direction, int)  {}
func (socket) bufferSize(direction) int  { return 0 }
func (socket) clampWindow(int)           {}
func (socket) setTuning(direction, bool) {}
func (socket) queued(direction) int      { return 0 }
func (socket) discard()                  {}
func (socket) state() tcpState           { return tcpState{} }

func send(fd uintptr, p []byte, _ bool) (int, error) { return syscall.Write(int(fd), p) }
