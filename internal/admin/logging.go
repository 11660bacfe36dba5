package admin

import (
	"encoding/json"
	"net/http"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

func (s *Server) showLogging(w http.ResponseWriter, _ *http.Request) {
	w.Header().Set("Content-Type", "application/json")
	now := exposure.Logging{Level: s.opts.Logger.Level().String(), AccessLog: new(s.opts.AccessLog.Load())}
	_ = json.NewEncoder(w).Encode(now) // fails only if the caller has gone
}

// changeLogging answers PATCH, which no browser sends to another site without first asking.
func (s *Server) changeLogging(w http.ResponseWriter, r *http.Request) {
	var change exposure.Logging
	decoder := json.NewDecoder(http.MaxBytesReader(w, r.Body, 1<<10))
	decoder.DisallowUnknownFields()
	decodeErr := decoder.Decode(&change)
	level, levelErr := zapcore.ParseLevel(change.Level)
	if decodeErr != nil || levelErr != nil || level > zapcore.ErrorLevel {
		http.Error(w, `send JSON such as {"logLevel": "debug", "accessLog": true}; the levels are debug, info, warn and error`, http.StatusBadRequest)
		return
	}
	if change.Level == "" {
		level = s.opts.Logger.Level()
	}
	if change.Level == "" && change.AccessLog != nil && *change.AccessLog {
		level = min(level, zapcore.InfoLevel) // which is that of its lines
	}
	if level != s.opts.Logger.Level() && s.opts.LogLevel == nil {
		http.Error(w, "the program that runs this appliance has fixed its log level", http.StatusConflict)
		return
	}
	if change.AccessLog != nil {
		s.opts.AccessLog.Store(*change.AccessLog)
	}
	s.opts.Logger.Warn("the logging is changed until the next start", zap.Stringer("logLevel", level), zap.Bool("accessLog", s.opts.AccessLog.Load()))
	if s.opts.LogLevel != nil {
		s.opts.LogLevel.SetLevel(level)
	}
	s.showLogging(w, r)
}
