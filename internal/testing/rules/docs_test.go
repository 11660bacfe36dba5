package rules

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

// TestDocsNameWhatTheCodeHas keeps the manual in step with the names that users meet.
func TestDocsNameWhatTheCodeHas(t *testing.T) {
	t.Chdir("../../..")
	for _, c := range []struct{ page, sources, pattern string }{
		{"reference", "*/metrics.go", `"(tsappliance_\w+)"`},
		{"reference", "internal/manifest/annotations.go", `annotation\w+ += "(\S+)"`},
		{"troubleshooting", "internal/exposure/problem.go", `Reason = "(\w+)"`},
		{"troubleshooting", "[ds]*/*.go", `refusal = "(\w+)"`},
	} {
		page, err := os.ReadFile("docs/" + c.page + ".md")
		paths, globErr := filepath.Glob(c.sources)
		if err != nil || globErr != nil {
			t.Fatal(err, globErr)
		}
		found := 0
		for _, path := range paths {
			source, err := os.ReadFile(path)
			if err != nil {
				t.Fatal(err)
			}
			for _, match := range regexp.MustCompile(c.pattern).FindAllStringSubmatch(string(source), -1) {
				if found++; !strings.Contains(string(page), "`"+match[1]+"`") {
					t.Errorf("docs/%s.md lacks %s, from %s", c.page, match[1], path)
				}
			}
		}
		if found == 0 {
			t.Errorf("nothing in %s matches %s", c.sources, c.pattern)
		}
	}
}
