package box

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

// KubeProgram returns the path of a Kubernetes program, such as kubelet or helm,
// which is the same inside a box and outside. It looks in $KUBEBUILDER_ASSETS,
// in the module's bin/kube/bin, and on PATH.
func KubeProgram(t testing.TB, name string) string {
	t.Helper()
	root := filepath.Dir(strings.TrimSpace(string(runGo(t, ".", "env", "GOMOD"))))
	for _, dir := range []string{os.Getenv("KUBEBUILDER_ASSETS"), filepath.Join(root, "bin", "kube", "bin")} {
		if path, err := exec.LookPath(filepath.Join(dir, name)); dir != "" && err == nil {
			path, err = filepath.Abs(path)
			lab.Must(t, "find "+name, err)
			return path
		}
	}
	path, err := exec.LookPath(name)
	lab.Need(t, name+" (make deps fetches it)", err)
	return path
}

// FakeSysctl covers a machine-wide sysctl, such as vm/overcommit_memory, with a
// plain file that only the box sees. The kernel's own setting does not change.
func (b *Box) FakeSysctl(t testing.TB, name, value string) {
	t.Helper()
	path := filepath.Join(b.Dir, "sysctl-"+strings.ReplaceAll(name, "/", "."))
	lab.Must(t, "write a stand-in for "+name, os.WriteFile(path, []byte(value+"\n"), 0o644))
	b.Run(t, "mount", "--bind", path, "/proc/sys/"+name)
}
