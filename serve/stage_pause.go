package serve

import (
	"io"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tsappliance/tsappliance/internal/contain"
	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/web/httpclient"
)

// pauseStage bounds each wait for the backend, as nginx's time-outs do. A wait for the client does not count.
type pauseStage struct{ passes }

func (pauseStage) editRequest(x *exchange) {
	x.call.ConnectTimeout = x.route.Filters.Edits.Limits.Connect
}

func (pauseStage) begin(x *exchange) (end func(), _ error) {
	limits := x.route.Filters.Edits.Limits
	if limits.Send == 0 && limits.Read == 0 {
		return nil, nil
	}
	w := &pauseWatch{x: x, limits: limits, step: min(exposure.Narrower(limits.Send, limits.Read)/10, time.Second), since: time.Now()}
	x.pauses = w
	w.mu.Lock()
	defer w.mu.Unlock()
	w.timer = time.AfterFunc(w.step, contain.Func(w.look, x.breakOff))
	return w.stop, nil
}

// pauseWatch looks at a request now and then, which costs less than a deadline for each read.
type pauseWatch struct {
	x      *exchange
	limits exposure.Limits
	step   time.Duration
	// streamed counts the bytes of an upgraded connection.
	streamed atomic.Int64

	mu sync.Mutex
	// timer is nil once the request has ended.
	timer *time.Timer
	// since is when a look first found this phase and progress.
	since    time.Time
	phase    httpclient.Phase
	progress int64
}

func (w *pauseWatch) stop() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.timer.Stop()
	w.timer = nil
}

func (w *pauseWatch) look() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.timer == nil {
		return
	}
	x := w.x
	phase, progress := x.call.Phase(), x.call.Progress()+w.streamed.Load()
	var longest time.Duration
	switch {
	case x.writing.Load():
	case phase == httpclient.Reading:
		longest = w.limits.Read
	case phase == httpclient.Sending && x.upload == nil:
		longest = exposure.Narrower(w.limits.Send, w.limits.Read)
	case phase == httpclient.Sending && !x.upload.isReading.Load():
		longest = w.limits.Send
	}
	if longest == 0 || phase != w.phase || progress != w.progress {
		w.since, w.phase, w.progress = time.Now(), phase, progress
	} else if time.Since(w.since) >= longest {
		x.abort(httpclient.ErrTimeout)
		return
	}
	w.timer.Reset(w.step)
}

// follow returns a reader of one side of an upgraded connection. A nil watch leaves that as it is.
func (w *pauseWatch) follow(from io.Reader) io.Reader {
	if w == nil {
		return from
	}
	return countingReader{from, &w.streamed}
}

type countingReader struct {
	io.Reader
	count *atomic.Int64
}

func (r countingReader) Read(b []byte) (int, error) {
	n, err := r.Reader.Read(b)
	r.count.Add(int64(n))
	return n, err
}
