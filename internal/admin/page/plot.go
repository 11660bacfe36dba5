package page

import (
	"fmt"
	"strings"
	"time"
)

const (
	// SampleInterval is the time that one Sample covers.
	SampleInterval = 2 * time.Second
	// Samples is how many the plot shows.
	Samples = 150
	// plotHeight is in the units of the plot's view box, whose width is Samples.
	plotHeight = 30
	// quietest is the least that fills the plot, so that keep-alives stay flat.
	quietest = 4 << 10
)

// Sample counts the tunnel's bytes. Relayed is the part of both directions that went through DERP.
type Sample struct{ Received, Sent, Relayed int64 }

// plot has the points of two lines, with the newest at the right edge.
type plot struct {
	Width, Height        int
	Received, Sent       string
	NowReceived, NowSent string
	Peak                 string
	Minutes              int
}

func plotOf(samples []Sample) plot {
	var peak int64
	var last Sample
	for _, last = range samples {
		peak = max(peak, last.Received, last.Sent)
	}
	top := max(peak, quietest)
	return plot{
		Width: Samples, Height: plotHeight, Minutes: int(Samples * SampleInterval / time.Minute),
		Received:    points(samples, top, func(s Sample) int64 { return s.Received }),
		Sent:        points(samples, top, func(s Sample) int64 { return s.Sent }),
		NowReceived: rate(last.Received), NowSent: rate(last.Sent), Peak: rate(peak),
	}
}

// points leaves out those in the middle of a level stretch, so the line of a quiet node is short and does not change.
func points(samples []Sample, top int64, bytesOf func(Sample) int64) string {
	y := func(i int) int64 { return plotHeight - plotHeight*bytesOf(samples[i])/top }
	var line strings.Builder
	for i := range samples {
		isLevel := i > 0 && i < len(samples)-1 && y(i-1) == y(i) && y(i) == y(i+1)
		if !isLevel {
			fmt.Fprintf(&line, "%d,%d ", Samples-len(samples)+i+1, y(i))
		}
	}
	return line.String()
}

func rate(bytes int64) string { return size(float64(bytes)/SampleInterval.Seconds()) + "/s" }

func size(bytes float64) string {
	units := []string{"B", "kB", "MB", "GB", "TB"}
	for bytes >= 999.5 && len(units) > 1 {
		bytes, units = bytes/1000, units[1:]
	}
	return fmt.Sprintf("%.3g %s", bytes, units[0])
}
