package tally

import (
	"sync/atomic"
	"time"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// Event is the opening of a TCP connection or a UDP session, or its end.
type Event struct {
	exposure.Flow
	Protocol exposure.Protocol
	// App is empty for a flow that is routed.
	App   string
	Began time.Time
	// The rest is for the end.
	Ended               time.Time
	ToBackend, ToClient int64
}

// Flows counts those of one node. A nil one counts nothing.
type Flows struct {
	Book *Book
	// Note, if set, hears of each Event. It must not block.
	Note func(Event)
}

// Flow is one of them. A nil one counts nothing.
type Flow struct {
	app                 *App
	toBackend, toClient atomic.Int64
	// note and opened are nil unless Events are wanted.
	note   func(Event)
	opened *Event
}

// Refuse counts a flow that an app did not get.
func (all *Flows) Refuse(app, reason string) {
	if all != nil {
		all.Book.Of(app).Refuse(reason)
	}
}

// Open begins f, which must then be closed once.
func (all *Flows) Open(f *Flow, app string, proto exposure.Protocol, flow exposure.Flow) {
	if all == nil {
		return
	}
	f.app = all.Book.Of(app)
	if f.app != nil {
		f.app.flows.Add(1)
		f.app.openFlows.Add(1)
	}
	if all.Note != nil {
		f.note, f.opened = all.Note, &Event{Flow: flow, Protocol: proto, App: app, Began: time.Now()}
		f.note(*f.opened)
	}
}

// Carried adds payload bytes.
func (f *Flow) Carried(toBackend, toClient int) {
	if f == nil {
		return
	}
	f.app.Carried(int64(toBackend), int64(toClient))
	if f.note != nil {
		f.toBackend.Add(int64(toBackend))
		f.toClient.Add(int64(toClient))
	}
}

// Close does nothing for a Flow that was not opened.
func (f *Flow) Close() {
	if f.app != nil {
		f.app.openFlows.Add(-1)
	}
	if f.note != nil {
		end := *f.opened
		end.Ended, end.ToBackend, end.ToClient = time.Now(), f.toBackend.Load(), f.toClient.Load()
		f.note(end)
	}
}
