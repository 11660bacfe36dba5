// Package console prints for a terminal. Text from users and peers may hold characters that would
// move the cursor, start a line or reorder one. This package shows each as an escape such as \u001b.
package console

import (
	"fmt"
	"io"
	"strings"
	"unicode"
	"unicode/utf8"
)

func isControl(r rune) bool {
	return unicode.In(r, unicode.Cc, unicode.Zl, unicode.Zp, unicode.Bidi_Control)
}

// escape also replaces the bytes that are not UTF-8, some of which are controls to an 8-bit terminal.
func escape(text string, escapes func(rune) bool) string {
	if utf8.ValidString(text) && !strings.ContainsFunc(text, escapes) {
		return text
	}
	var b strings.Builder
	for _, r := range text {
		if escapes(r) {
			fmt.Fprintf(&b, `\u%04x`, r)
		} else {
			b.WriteRune(r)
		}
	}
	return b.String()
}

// Line returns text as one line, with no control character.
func Line(text string) string { return escape(text, isControl) }

// Lines is an argument of Fprintf whose own tabs and line ends are meant.
type Lines string

// Fprintf takes tabs and line ends only from the format and from Lines. Any other argument is printed as a Line.
// A failed write is left for the writer's Flush to report, if it has one.
func Fprintf(w io.Writer, format string, args ...any) {
	escaped := make([]any, len(args))
	for i, arg := range args {
		escaped[i] = argument{arg}
	}
	fmt.Fprintf(w, format, escaped...)
}

type argument struct{ value any }

func (a argument) Format(f fmt.State, verb rune) {
	_, hasLayout := a.value.(Lines)
	escapes := func(r rune) bool { return isControl(r) && (!hasLayout || r != '\n' && r != '\t') }
	fmt.Fprint(f, escape(fmt.Sprintf(fmt.FormatString(f, verb), a.value), escapes))
}

// JSON escapes the controls that JSON's encoders leave as they are: all but those below the space.
// What is written keeps its meaning as JSON. No write may end inside a character.
type JSON struct{ To io.Writer }

func (j JSON) Write(p []byte) (int, error) {
	text := escape(string(p), func(r rune) bool { return r > '~' && isControl(r) })
	if _, err := io.WriteString(j.To, text); err != nil {
		return 0, err
	}
	return len(p), nil
}
