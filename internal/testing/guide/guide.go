// Package guide runs the commands of a page of the manual, and compares what they print.
//
// It reads the blocks marked console. A line that begins with "$ " is a command, which goes on
// after a backslash or to the EOF of a here-document. The other lines are its output, in which
// "..." stands for any number of lines, or for a part of one. Addresses, ages, dates and spacing may differ.
package guide

import (
	"fmt"
	"os"
	"regexp"
	"strings"
)

// Step is a command, and the output that the page shows.
type Step struct{ Command, Output string }

// Read returns the steps of a page.
func Read(path string) ([]Step, error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	var steps []Step
	for _, block := range regexp.MustCompile("(?ms)^```console\n(.*?)^```$").FindAllStringSubmatch(string(text), -1) {
		if !strings.HasPrefix(block[1], "$ ") {
			return nil, fmt.Errorf("%s: a block begins with %.40q, and not with a command", path, block[1])
		}
		for line := range strings.Lines(block[1]) {
			if command, isCommand := strings.CutPrefix(line, "$ "); isCommand {
				steps = append(steps, Step{Command: command})
			} else if last := &steps[len(steps)-1]; last.goesOn() {
				last.Command += line
			} else {
				last.Output += line
			}
		}
	}
	if len(steps) == 0 {
		return nil, fmt.Errorf("%s has no console block", path)
	}
	return steps, nil
}

func (s Step) goesOn() bool {
	return strings.HasSuffix(s.Command, "\\\n") || strings.Contains(s.Command, "<<EOF") && !strings.HasSuffix(s.Command, "\nEOF\n")
}

var (
	changing = regexp.MustCompile(`\b(?:\d+\.){3}\d+(?::\d{5})?\b|\bfd7a:[\da-f:]+|\b(?:\d+[hms])+\b|\b\d{4}-\d\d-\d\d\b`)
	spaces   = regexp.MustCompile(`[ \t]+`)
	onlyAsks = regexp.MustCompile(`^(?:curl |ssh-keyscan |kubectl .*\b(?:get|logs|auth) |.*\btsappliance (?:status|migrate\n))`)
)

// MayRepeat reports whether the command changes nothing, so that a reader would try it until it works.
func (s Step) MayRepeat() bool { return onlyAsks.MatchString(s.Command) }

// Shows reports whether the page shows this output.
func (s Step) Shows(output string) bool {
	pattern := "^"
	for _, line := range plainLines(s.Output) {
		if line == "..." {
			pattern += `(?:.*\n)*`
		} else {
			pattern += strings.ReplaceAll(regexp.QuoteMeta(line), `\.\.\.`, ".*") + `\n`
		}
	}
	return regexp.MustCompile(pattern + "$").MatchString(strings.Join(append(plainLines(output), ""), "\n"))
}

// plainLines leaves out empty lines, and masks what differs from run to run.
func plainLines(text string) (lines []string) {
	for line := range strings.Lines(text) {
		if line = strings.TrimSpace(line); line != "" {
			lines = append(lines, spaces.ReplaceAllString(changing.ReplaceAllString(line, "#"), " "))
		}
	}
	return lines
}
