package image

import (
	"debug/buildinfo"
	"debug/elf"
	"flag"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/tsappliance/tsappliance/internal/testing/box"
)

const (
	image   = "localhost/tsappliance:test"
	version = "v0.0.0-image-test"
	root    = "../.."
	binary  = "/usr/local/bin/tsappliance"
)

var arch = flag.String("arch", "", "the `architecture` that TestCrossBuild builds for, such as arm64")

// TestImage builds each target once. The default one must build without compat's base.
func TestImage(t *testing.T) {
	b := box.New(t)
	b.Build(t, image, root, "--build-arg", "VERSION="+version)

	t.Run("static binary", func(t *testing.T) { checkBinary(t, b, runtime.GOARCH) })
	t.Run("not root", func(t *testing.T) {
		if user := inspect(t, b, "{{.Config.User}}"); user != "65532:65532" {
			t.Errorf("user = %q, want 65532:65532", user)
		}
	})
	t.Run("version", func(t *testing.T) {
		if out := runOnce(t, b, "version"); !strings.Contains(out, version) {
			t.Errorf("version printed %q, want %s in it", out, version)
		}
	})
	t.Run("no arguments shows help", func(t *testing.T) {
		if out := runOnce(t, b); !strings.Contains(out, "Usage") {
			t.Errorf("printed %q, want the usage", out)
		}
	})
	t.Run("dev once", func(t *testing.T) { t.Log(runOnce(t, b, "dev", "--once")) })
	t.Run("dev on a published port", func(t *testing.T) { testPublishedPort(t, b) })
	s := startSite(t, b)
	t.Run("run forwards and keeps its address", func(t *testing.T) { testRun(t, b, s) })
	t.Run("kernel engine names what it lacks", func(t *testing.T) { testCures(t, b, s) })
	t.Run("labels", func(t *testing.T) { testLabels(t, b, s) })
	t.Run("five apps on headscale", func(t *testing.T) { testFiveApps(t, b) })
	t.Run("compat", func(t *testing.T) { testCompat(t, b, s) })
}

func TestCrossBuild(t *testing.T) {
	if *arch == "" {
		t.Skip("compiles everything a second time: run make cross, or pass -arch")
	}
	b := box.New(t)
	b.Build(t, image, root, "--platform", "linux/"+*arch)
	checkBinary(t, b, *arch)
}

func inspect(t *testing.T, b *box.Box, format string) string {
	t.Helper()
	return b.Run(t, "podman", "image", "inspect", "--format", format, image)
}

// checkBinary checks that the image and its program are for the same
// architecture, and that the program needs no other file.
func checkBinary(t *testing.T, b *box.Box, arch string) {
	if got := inspect(t, b, "{{.Os}}/{{.Architecture}}"); got != "linux/"+arch {
		t.Errorf("the image is for %s, want linux/%s", got, arch)
	}
	path := filepath.Join(b.Dir, "tsappliance")
	b.Run(t, "cp", b.Run(t, "podman", "image", "mount", image)+binary, path)
	file, err := os.Open(path)
	if err != nil {
		t.Fatal(err)
	}
	defer file.Close()

	program, err := elf.NewFile(file)
	if err != nil {
		t.Fatal(err)
	}
	if program.Section(".interp") != nil {
		t.Error("the program needs a dynamic loader")
	}
	info, err := buildinfo.Read(file)
	if err != nil {
		t.Fatal(err)
	}
	for _, want := range []string{"\tGOARCH=" + arch + "\n", "\tgolang.org/x/crypto/x509roots/fallback\t"} {
		if !strings.Contains(info.String(), want) {
			t.Errorf("the program's build information lacks %q:\n%s", strings.TrimSpace(want), info)
		}
	}
}
