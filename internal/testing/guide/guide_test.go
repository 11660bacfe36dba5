package guide

import (
	"os"
	"path/filepath"
	"slices"
	"testing"
)

func TestRead(t *testing.T) {
	path := filepath.Join(t.TempDir(), "page.md")
	page := "```sh\n$ not run\n```\n\n```console\n$ a \\\n  b\nout\n$ cat <<EOF\nin\nEOF\nin\n```\n"
	if err := os.WriteFile(path, []byte(page), 0o600); err != nil {
		t.Fatal(err)
	}
	want := []Step{{"a \\\n  b\n", "out\n"}, {"cat <<EOF\nin\nEOF\n", "in\n"}}
	if got, err := Read(path); err != nil || !slices.Equal(got, want) {
		t.Errorf("%q, %v", got, err)
	}
}

func TestShows(t *testing.T) {
	for _, c := range []struct {
		page, output string
		want         bool
	}{
		{"web  100.64.0.2  443  5s\n", "web 100.64.0.17 443 1m2s", true},
		{"web  100.64.0.2  443  5s\n", "web 100.64.0.2 80 5s", false},
		{"web  100.64.0.2  443  5s\n", "web 443 5s", false},
		{"Ready: yes\n", "Ready: yes\n\nWarning: x\n", false},
		{"a\n...\nd ... e\n", "a\nb\nc\nd and e\n", true},
		{"a\n...\nd\n", "a\nb\n", false},
		{"", "", true},
		{"", "error", false},
	} {
		if got := (Step{Output: c.page}).Shows(c.output); got != c.want {
			t.Errorf("%q shows %q: %t", c.page, c.output, got)
		}
	}
}
