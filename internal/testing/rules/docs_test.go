package rules

import (
	"cmp"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
)

// TestDocsNameWhatTheCodeHas keeps the manual in step with the names that users meet.
func TestDocsNameWhatTheCodeHas(t *testing.T) {
	t.Chdir("../../..")
	for _, c := range []struct{ page, sources, pattern string }{
		{"reference", "*/*.go", `Name: +"(tsappliance_\w+)"`},
		{"reference", "*/metrics.go", `"(tsappliance_\w+)"`},
		{"reference", "internal/*/metrics.go", `"(tsappliance_\w+)"`},
		{"troubleshooting", "internal/exposure/problem.go", `Reason = "(\w+)"`},
		{"troubleshooting", "dataplane/*.go", `refusal = "(\w+)"`},
		{"troubleshooting", "serve/*.go", `refused\w+ += refusal\{(?:reason: )?"(\w+)"`},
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

var (
	link         = regexp.MustCompile(`\]\(([^):#]*)(?:#([^)]+))?\)`)
	heading      = regexp.MustCompile(`(?m)^#+ (.+)$`)
	notInATarget = regexp.MustCompile(`[^a-z0-9 -]`)
)

func TestLinksLeadSomewhere(t *testing.T) {
	t.Chdir("../../..")
	pages, err := filepath.Glob("docs/*.md")
	if err != nil || len(pages) == 0 {
		t.Fatal("no pages: ", err)
	}
	for _, page := range append(pages, "README.md") {
		text, err := os.ReadFile(page)
		if err != nil {
			t.Fatal(err)
		}
		for _, match := range link.FindAllStringSubmatch(string(text), -1) {
			path, section := filepath.Join(filepath.Dir(page), cmp.Or(match[1], filepath.Base(page))), match[2]
			if _, err := os.Stat(path); err != nil {
				t.Errorf("%s: %v", page, err)
			} else if section != "" && !slices.Contains(sectionsOf(t, path), section) {
				t.Errorf("%s: %s has no section %s", page, path, section)
			}
		}
	}
}

func sectionsOf(t *testing.T, page string) (sections []string) {
	text, err := os.ReadFile(page)
	if err != nil {
		t.Fatal(err)
	}
	for _, match := range heading.FindAllStringSubmatch(string(text), -1) {
		sections = append(sections, strings.ReplaceAll(notInATarget.ReplaceAllString(strings.ToLower(match[1]), ""), " ", "-"))
	}
	return sections
}
