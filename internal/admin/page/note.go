package page

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// health orders what is shown, and is its class in the style sheet.
type health uint8

const (
	bad health = iota
	doubtful
	// neutral is for what is known to be neither well nor unwell.
	neutral
	good
)

func (h health) String() string { return [...]string{"bad", "doubtful", "neutral", "good"}[h] }

// note is a text with a colour.
type note struct {
	Text   string
	Health health
}

// worstNote returns the first among equals.
func worstNote(notes ...note) note {
	return slices.MinFunc(notes, func(a, b note) int { return cmp.Compare(a.Health, b.Health) })
}

func stateNote(state exposure.State) note {
	switch state {
	case exposure.Serving, exposure.Standby:
		return note{string(state), good}
	case exposure.NotCalled:
		return note{"not yet called", neutral}
	case exposure.Degraded, exposure.StillStarting:
		return note{string(state), doubtful}
	}
	return note{string(state), bad}
}

func (s Snapshot) expiry(what string, at time.Time) note {
	const day, soon = 24 * time.Hour, 14 * 24 * time.Hour
	date := at.UTC().Format(time.DateOnly)
	switch left := at.Sub(s.Taken); {
	case left <= 0:
		return note{fmt.Sprintf("%s expired on %s", what, date), bad}
	case left < soon:
		return note{fmt.Sprintf("%s until %s, %s left", what, date, count(int(left/day), "day")), doubtful}
	}
	return note{fmt.Sprintf("%s until %s", what, date), good}
}

func count(n int, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}
