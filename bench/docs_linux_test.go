package bench

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

// section is one benchmark's part of performance.md. A nil section writes nothing.
type section struct {
	name  string
	began time.Time
	// stolen is the CPU time that other guests had taken by then.
	stolen time.Duration
}

// A run is fit for the docs if it has leastRounds, and other guests took no more than mostStolen of the CPUs.
const leastRounds, mostStolen = 3, 0.05

// findSection returns nil without -docs, or a name, or enough rounds. It fails now, and not after the runs, if the marks are missing.
func findSection(b *testing.B, name string) *section {
	b.Helper()
	if *docs == "" || name == "" || roundsOr(leastRounds) < leastRounds {
		return nil
	}
	s := &section{name, time.Now(), stolenTime(b)}
	s.pageWith(b, "")
	return s
}

func pagePath() string { return filepath.Join(*docs, "performance.md") }

func (s *section) pageWith(b *testing.B, text string) string {
	b.Helper()
	page, err := os.ReadFile(pagePath())
	lab.Must(b, "read the docs", err)
	replaced, err := replaceSection(string(page), s.name, text)
	lab.Must(b, "read "+pagePath(), err)
	return replaced
}

func replaceSection(page, name, text string) (string, error) {
	const opening, end = "<!-- bench ", "<!-- end -->"
	begin := opening + name + " -->\n"
	before, rest, _ := strings.Cut(page, begin)
	old, after, found := strings.Cut(rest, end)
	if !found || strings.Contains(old, opening) {
		return "", fmt.Errorf("it lacks the marks %q and %q", begin, end)
	}
	return before + begin + text + end + after, nil
}

func (s *section) isFit(b *testing.B) bool {
	return s != nil && !b.Failed() && (stolenTime(b)-s.stolen).Seconds() <= mostStolen*time.Since(s.began).Seconds()
}

// publish prints text, and puts it in the docs if the run is fit for them.
func (s *section) publish(b *testing.B, text string) {
	b.Helper()
	fmt.Printf("\n%s\n", text)
	if s.isFit(b) {
		lab.Must(b, "write the docs", os.WriteFile(pagePath(), []byte(s.pageWith(b, text)), 0o644))
	} else if *docs != "" {
		fmt.Println("The docs are left alone: they take only a whole, undisturbed run of three rounds.")
	}
}

func (s *section) publishChart(b *testing.B, name string, c chart) {
	b.Helper()
	if s.isFit(b) {
		lab.Must(b, "write the chart", os.WriteFile(filepath.Join(*docs, name), []byte(c.svg()), 0o644))
	}
}

func TestReplaceSectionLeavesTheOthers(t *testing.T) {
	const page = "<!-- bench open -->\n<!-- bench a -->\n1\n<!-- end -->\ntext\n<!-- bench b -->\n2\n<!-- end -->\n"
	got, err := replaceSection(page, "a", "new\n")
	if want := strings.Replace(page, "1", "new", 1); err != nil || got != want {
		t.Errorf("got %q and %v, want %q", got, err, want)
	}
	for _, name := range []string{"missing", "open"} {
		got, err := replaceSection(page, name, "")
		if err == nil {
			t.Errorf("replacing %q gave %q, want an error", name, got)
		}
	}
}
