package main

import (
	"os"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
	"golang.org/x/term"
)

// newLogger writes to standard error: for people on a terminal, JSON otherwise.
// It also takes over the standard logger, which some of tsnet uses.
func newLogger(levelName string) (*zap.Logger, error) {
	level, err := zapcore.ParseLevel(levelName)
	if err != nil || level > zapcore.ErrorLevel {
		return nil, usagef("--log-level: %q is not a level; use debug, info, warn or error", levelName)
	}
	format := zap.NewProductionEncoderConfig()
	format.EncodeTime, format.EncodeDuration = zapcore.RFC3339NanoTimeEncoder, zapcore.StringDurationEncoder
	encoder := zapcore.NewJSONEncoder(format)
	if term.IsTerminal(int(os.Stderr.Fd())) {
		format.EncodeTime, format.EncodeLevel = zapcore.TimeEncoderOfLayout(time.TimeOnly), zapcore.CapitalColorLevelEncoder
		if os.Getenv("NO_COLOR") != "" {
			format.EncodeLevel = zapcore.CapitalLevelEncoder
		}
		format.ConsoleSeparator = " "
		encoder = zapcore.NewConsoleEncoder(format)
	}
	log := zap.New(zapcore.NewCore(encoder, zapcore.Lock(os.Stderr), level))
	_, err = zap.RedirectStdLogAt(log, zapcore.DebugLevel)
	return log, err
}
