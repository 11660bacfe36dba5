package main

import (
	"testing"

	"go.uber.org/zap/zapcore"
)

func TestALogMessageStaysOnItsLine(t *testing.T) {
	encoder := lineEncoder{zapcore.NewConsoleEncoder(zapcore.EncoderConfig{MessageKey: "msg"})}.Clone()
	line, err := encoder.EncodeEntry(zapcore.Entry{Message: "a\x1b[2J\nb"}, nil)
	if want := `a\u001b[2J\u000ab` + "\n"; err != nil || line.String() != want {
		t.Errorf("got %q, %v; want %q", line, err, want)
	}
}
