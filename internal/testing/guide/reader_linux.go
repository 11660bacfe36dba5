package guide

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/internal/testing/box"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

// AppImage is the app of every page. The tests have a stand-in under its name.
const AppImage = "docker.io/hashicorp/http-echo:1.0"

// ForgeImage is an app with both HTTP and SSH. It has a stand-in too.
const ForgeImage = "docker.io/gitea/gitea:1.24"

// patience is that of a reader who repeats a command.
const patience = 2 * time.Minute

// Reader follows pages in a box, starting from the module's root.
type Reader struct {
	Box  *box.Box
	Root string
	// Profile is run by bash before the first command. What it exports, functions too, is kept.
	Profile string
}

// Follow runs the commands of docs/NAME.md. One that may be repeated need not exit 0.
func (r Reader) Follow(t *testing.T, name string) {
	t.Helper()
	root, err := filepath.Abs(r.Root)
	lab.Must(t, "find the module", err)
	steps, err := Read(filepath.Join(root, "docs", name+".md"))
	lab.Must(t, "read the page", err)
	shell := filepath.Join(r.Box.Dir, name+".shell")
	lab.Must(t, "write the profile", os.WriteFile(shell, []byte("cd '"+root+"'\n"+r.Profile), 0o600))
	const script = `source "$0"; set -o pipefail; eval "$1"; code=$?
		{ export -p; export -pf; printf 'cd %q\n' "$PWD"; } >"$0"; exit $code`
	for _, step := range steps {
		began := time.Now()
		for {
			output, err := r.Box.Command("timeout", "300", "bash", "-c", script, shell, step.Command).CombinedOutput()
			if step.Shows(string(output)) && (err == nil || step.MayRepeat()) {
				break
			}
			if !step.MayRepeat() || time.Since(began) > patience {
				t.Fatalf("$ %s%s\nIts error is %v, and docs/%s.md shows:\n%s", step.Command, output, err, name, step.Output)
			}
			time.Sleep(500 * time.Millisecond)
		}
	}
}

// BuildApp gives the box's podman the stand-in for AppImage.
func (r Reader) BuildApp(t testing.TB) {
	t.Helper()
	r.buildStandIn(t, "echo", AppImage, "65532")
}

// BuildForge gives it the stand-in for ForgeImage.
func (r Reader) BuildForge(t testing.TB) {
	t.Helper()
	r.buildStandIn(t, "forge", ForgeImage, "0")
}

func (r Reader) buildStandIn(t testing.TB, program, image, user string) {
	t.Helper()
	path := filepath.Join(r.Box.Dir, program)
	build := exec.CommandContext(t.Context(), "go", "build", "-o", path, "./internal/testing/guide/testdata/"+program)
	build.Dir, build.Env = r.Root, append(os.Environ(), "CGO_ENABLED=0")
	if out, err := build.CombinedOutput(); err != nil {
		t.Fatalf("build the app: %v\n%s", err, out)
	}
	r.Box.ImportProgram(t, path, image, user)
}
