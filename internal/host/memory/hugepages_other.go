//go:build !linux

package memory

func refuseHugePages() {}
