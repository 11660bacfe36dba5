package appliance

import (
	"encoding/json"
	"net/http"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

func (a *Appliance) showLogging(w http.ResponseWriter, _ *http.Request) {
	w.Header().Set("Content-Type", "application/json")
	now := exposure.Logging{Level: a.log.Level().String(), AccessLog: new(a.accessLog.Load())}
	_ = json.NewEncoder(w).Encode(now) // fails only if the caller has gone
}

// changeLogging answers PATCH, which no browser sends to another site without first asking.
func (a *Appliance) changeLogging(w http.ResponseWriter, r *http.Request) {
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
		level = a.log.Level()
	}
	if change.Level == "" && change.AccessLog != nil && *change.AccessLog {
		level = min(level, zapcore.InfoLevel) // which is that of its lines
	}
	if level != a.log.Level() && a.cfg.LogLevel == nil {
		http.Error(w, "the program that runs this appliance has fixed its log level", http.StatusConflict)
		return
	}
	if change.AccessLog != nil {
		a.accessLog.Store(*change.AccessLog)
	}
	a.log.Warn("the logging is changed until the next start", zap.Stringer("logLevel", level), zap.Bool("accessLog", a.accessLog.Load()))
	if a.cfg.LogLevel != nil {
		a.cfg.LogLevel.SetLevel(level)
	}
	a.showLogging(w, r)
}
