package console

import (
	"encoding/json"
	"errors"
	"strings"
	"testing"
)

func TestOnlyTheFormatLaysTextOut(t *testing.T) {
	var out strings.Builder
	Fprintf(&out, "%s\t%v %3d %s %s\n", "é\x1b\n\t\x7f\u009b\u202e\u2028", errors.New("\r"), 7, "\x9b", Lines("a\n\tb\a"))
	want := `é\u001b\u000a\u0009\u007f\u009b\u202e\u2028` + "\t" + `\u000d   7 ` + "\ufffd a\n\tb" + `\u0007` + "\n"
	if out.String() != want {
		t.Errorf("got %q, want %q", &out, want)
	}
}

func TestJSONKeepsItsMeaning(t *testing.T) {
	const text = "é\x1b\x7f\\\u009b\u202e"
	var out strings.Builder
	var back string
	err := errors.Join(json.NewEncoder(JSON{&out}).Encode(text), json.Unmarshal([]byte(out.String()), &back))
	if err != nil || back != text || strings.ContainsFunc(strings.TrimSpace(out.String()), isControl) {
		t.Errorf("wrote %q, which reads as %q, %v", &out, back, err)
	}
}
