package memory

import "golang.org/x/sys/unix"

// refuseHugePages keeps the kernel from making the unused pages of packet buffers resident.
func refuseHugePages() { _ = unix.Prctl(unix.PR_SET_THP_DISABLE, 1, 0, 0, 0) } // only memory is lost
