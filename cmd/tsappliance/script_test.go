package main

import (
	"errors"
	"os"
	"os/exec"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/rogpeppe/go-internal/testscript"
)

func TestMain(m *testing.M) { testscript.Main(m, map[string]func(){"tsappliance": main}) }

func TestScripts(t *testing.T) {
	testscript.Run(t, testscript.Params{
		Dir: "testdata",
		Setup: func(env *testscript.Env) error {
			env.Setenv("HOME", env.WorkDir+"/home")
			env.Setenv("GORACE", "atexit_sleep_ms=0")
			// Should a script ever get as far as joining, it must not leave this machine.
			env.Setenv("TS_CONTROL_URL", "http://127.0.0.1:1")
			env.Setenv("TS_DISABLE_PORTMAPPER", "true")
			return nil
		},
		Cmds: map[string]func(*testscript.TestScript, bool, []string){"exits": exits},
	})
}

// exits CODE COMMAND... runs a command and checks its exit code.
func exits(ts *testscript.TestScript, _ bool, args []string) {
	err := ts.Exec(args[1], args[2:]...)
	code := 0
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		code = exit.ExitCode()
	} else {
		ts.Check(err)
	}
	if strconv.Itoa(code) != args[0] {
		ts.Fatalf("exit code %d, want %s", code, args[0])
	}
}

func TestReferenceHasEveryFlag(t *testing.T) {
	parser, err := newParser()
	page, readErr := os.ReadFile("../../docs/reference.md")
	if err != nil || readErr != nil {
		t.Fatal(err, readErr)
	}
	for _, command := range parser.Model.Children {
		for _, flag := range command.Flags {
			row := regexp.MustCompile("(?m)^\\| `--" + flag.Name + "[ `].*").Find(page)
			if row == nil || flag.Default != "" && !strings.Contains(string(row), "`"+flag.Default+"`") {
				t.Errorf("docs/reference.md lacks --%s, or its default %q", flag.Name, flag.Default)
			}
		}
	}
}
