package dataplane

import "time"

const (
	// unansweredProbes make a client silent. They take the second half of PeerTimeout.
	unansweredProbes = 5
	// owedTimeout is about how long Linux goes on sending to a peer that does not answer.
	owedTimeout = 15 * time.Minute
)

// liveness follows whether a client still answers. Only unanswered probes count against it,
// so a process that was itself held up ends nothing, and neither does a reader that has paused.
type liveness struct {
	limits        *Limits
	heard, probed time.Duration
	// owed is when the client was last given something to acknowledge, after having had nothing.
	owed   time.Duration
	probes int
}

func (l *liveness) interval() time.Duration { return l.limits.PeerTimeout / (2 * unansweredProbes) }
func (l *liveness) isSilent() bool          { return l.probes > unansweredProbes }

func (l *liveness) deadline() time.Duration {
	switch {
	case l.probes == 0:
		return l.heard + l.limits.PeerTimeout/2
	case l.isSilent():
		return l.probed + l.limits.PeerTimeout/2
	default:
		return l.probed + l.interval()
	}
}

func (h *sendHalf) noteOwedLocked(now time.Duration) {
	if h.sender.Flushed() {
		h.liveness.owed = now
	}
}

func (h *sendHalf) noteHeardLocked(now time.Duration) {
	l := &h.liveness
	if l.isSilent() && h.watcher != nil {
		h.watcher.heard()
	}
	if l.probes > 0 {
		h.sender.Wake(now)
	}
	l.heard, l.probes = now, 0
}

func (h *sendHalf) checkLivenessLocked(now time.Duration, b *batch) {
	l := &h.liveness
	if now < l.deadline() || b.room() == 0 {
		return
	}
	l.probed = now
	l.probes++
	overslept := now-l.heard >= l.limits.SleepTimeout || !h.sender.Flushed() && now-max(l.heard, l.owed) >= owedTimeout
	if l.isSilent() && overslept {
		h.endLocked(now, resetting)
		return
	}
	if l.isSilent() && h.watcher != nil {
		h.watcher.silent(l.heard)
	}
	h.emitProbe(now, b)
}

// wasProbed reports whether the last thing that the client could have been answering was a probe.
func (h *sendHalf) wasProbed() bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.liveness.probes > 0
}
