package main

import (
	"os"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/buffer"
	"go.uber.org/zap/zapcore"
	"golang.org/x/term"

	"github.com/tsappliance/tsappliance/internal/console"
)

// newLogger writes to standard error: for people on a terminal, JSON otherwise.
// It also takes over the standard logger, which some of tsnet uses, and zap's own, which hears of panics.
func newLogger(levelName string) (*zap.Logger, *zap.AtomicLevel, error) {
	first, err := parseLogLevel(levelName)
	if err != nil {
		return nil, nil, err
	}
	level := zap.NewAtomicLevelAt(first)
	format := zap.NewProductionEncoderConfig()
	format.EncodeTime, format.EncodeDuration = zapcore.RFC3339NanoTimeEncoder, zapcore.StringDurationEncoder
	encoder := zapcore.NewJSONEncoder(format)
	if term.IsTerminal(int(os.Stderr.Fd())) {
		format.EncodeTime, format.EncodeLevel = zapcore.TimeEncoderOfLayout(time.TimeOnly), zapcore.CapitalColorLevelEncoder
		if os.Getenv("NO_COLOR") != "" {
			format.EncodeLevel = zapcore.CapitalLevelEncoder
		}
		format.ConsoleSeparator = " "
		encoder = lineEncoder{zapcore.NewConsoleEncoder(format)}
	}
	log := zap.New(zapcore.NewCore(encoder, zapcore.Lock(zapcore.AddSync(console.JSON{To: os.Stderr})), level))
	zap.ReplaceGlobals(log)
	_, err = zap.RedirectStdLogAt(log, zapcore.DebugLevel)
	return log, &level, err
}

// lineEncoder escapes a message, which the console's encoder prints as it is. The fields are JSON.
type lineEncoder struct{ zapcore.Encoder }

func (e lineEncoder) Clone() zapcore.Encoder { return lineEncoder{e.Encoder.Clone()} }

func (e lineEncoder) EncodeEntry(entry zapcore.Entry, fields []zapcore.Field) (*buffer.Buffer, error) {
	entry.Message = console.Line(entry.Message)
	return e.Encoder.EncodeEntry(entry, fields)
}

func parseLogLevel(name string) (zapcore.Level, error) {
	level, err := zapcore.ParseLevel(name)
	if err != nil || level > zapcore.ErrorLevel {
		return level, usagef("--log-level: %q is not a level; use debug, info, warn or error", name)
	}
	return level, nil
}

// onlyWhileDebugging returns a logger that is silent at any other level, which may change.
func onlyWhileDebugging(log *zap.Logger) *zap.Logger {
	return log.WithOptions(zap.WrapCore(func(core zapcore.Core) zapcore.Core { return debugCore{core} }))
}

type debugCore struct{ zapcore.Core }

func (c debugCore) Enabled(zapcore.Level) bool               { return c.Core.Enabled(zap.DebugLevel) }
func (c debugCore) With(fields []zapcore.Field) zapcore.Core { return debugCore{c.Core.With(fields)} }

func (c debugCore) Check(entry zapcore.Entry, checked *zapcore.CheckedEntry) *zapcore.CheckedEntry {
	if !c.Enabled(entry.Level) {
		return checked
	}
	return c.Core.Check(entry, checked)
}
