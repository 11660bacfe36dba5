// Package box gives a test a sandbox in which container runtimes run as root
// and leave nothing behind:
//
//	b := box.New(t)
//	b.Build(t, "localhost/app:test", "../..")
//	b.Run(t, "podman", "run", "--rm", "localhost/app:test", "version")
//
// A box has its own network, mount, PID, UTS, IPC and cgroup namespaces. Its
// only link is the loopback, so nothing in it reaches a registry or any other
// host. /run, /dev/shm, /var/lib, /var/log and /var/tmp start empty, and
// machine-wide sysctls are read-only. All other files are the machine's own: a
// box keeps well-behaved programs tidy and is no security boundary.
//
// The box ends with its test, or when the test's process dies, and the kernel
// then ends every process in it. It needs Linux and root; without them the test
// is skipped, or fails under CI=true.
package box
