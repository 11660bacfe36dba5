package serve

import (
	"bytes"
	"cmp"
	"errors"
	"io"
	"net/http"
	"strings"
	"time"

	"github.com/tsappliance/tsappliance/internal/contain"
	"github.com/tsappliance/tsappliance/internal/flow/limit"
	"github.com/tsappliance/tsappliance/internal/web/httpclient"
)

const (
	// longestBuffered bounds a body that is read whole before the backend gets any.
	longestBuffered = 64 << 20
	// bufferPause is how long the client of such a body may send nothing.
	bufferPause = time.Minute
)

var (
	refusedBodySize = refusal{"body_size", http.StatusRequestEntityTooLarge, "the request's body is too large"}

	errBodySize = errors.New(refusedBodySize.text)
	errNoMemory = errors.New("there is no memory for the request's body")
)

// bodySizeStage refuses a body that is too long: at once if its length is known, and otherwise when it gets there.
type bodySizeStage struct{ passes }

func (bodySizeStage) admit(x *exchange, r *http.Request) refusal {
	x.mostBodyBytes = x.route.Filters.Edits.Limits.BodyBytes
	if r.ContentLength > x.mostBodyBytes {
		x.leaveBodyUnread()
		return refusedBodySize
	}
	return admitted
}

// leaveBodyUnread ends an HTTP/1 connection in such a way that a client which is still sending gets the answer.
func (x *exchange) leaveBodyUnread() {
	if x.request.ProtoMajor == 1 {
		x.out.Header().Set("Connection", "close")
		x.conn.lingers.Store(true)
	}
}

// bufferStage gives the backend the length of a body that came without one.
type bufferStage struct{ passes }

func (bufferStage) begin(x *exchange) (end func(), _ error) {
	r := x.call.Request
	if r.ContentLength >= 0 || strings.HasPrefix(r.Header.Get("Content-Type"), "application/grpc") {
		return nil, nil
	}
	end, err := x.holdBody()
	r.ContentLength = x.held.length
	return end, err
}

// heldBody is one that has been read whole.
type heldBody struct {
	pieces [][]byte
	length int64
}

func (b *heldBody) reader() io.Reader {
	readers := make([]io.Reader, len(b.pieces))
	for i, piece := range b.pieces {
		readers[i] = bytes.NewReader(piece)
	}
	return io.MultiReader(readers...)
}

// holdBody reads the body into x.held. Each piece counts against its caller's share of the memory budget, until release.
func (x *exchange) holdBody() (release func(), err error) {
	const firstPiece, longestPiece = 4 << 10, 1 << 20
	var charges []*limit.Charge
	release = func() {
		for _, charge := range charges {
			charge.Release()
		}
	}
	x.held = new(heldBody)
	delete(x.call.Request.Header, "Expect") // the first read has the server answer it
	client := http.NewResponseController(&x.out)
	stop := x.endReadOnAbort(client)
	defer stop()
	for size := firstPiece; err == nil; size = min(2*size, longestPiece) {
		charge := new(limit.Charge)
		if !x.server.admit(charge, x.caller, x.owner, x, size) {
			return release, errNoMemory
		}
		charges = append(charges, charge)
		piece := make([]byte, 0, size)
		for len(piece) < size && err == nil {
			_ = client.SetReadDeadline(time.Now().Add(bufferPause)) // a client that has gone shows in the read
			// This follows the new deadline, which may have replaced the one that an abort has set.
			if cause := x.call.AbortCause(); cause != nil {
				return release, cause
			}
			var n int
			n, err = x.call.Body.Read(piece[len(piece):size])
			piece = piece[:len(piece)+n]
		}
		x.held.pieces, x.held.length = append(x.held.pieces, piece), x.held.length+int64(len(piece))
		if x.held.length > longestBuffered {
			return release, errBodySize
		}
	}
	_ = client.SetReadDeadline(time.Time{})
	if !errors.Is(err, io.EOF) {
		return release, cmp.Or[error](x.call.AbortCause(), httpclient.BodyError{Err: err})
	}
	x.call.Body, x.call.Request.Trailer = x.held.reader(), nil
	return release, nil
}

// endReadOnAbort has an abort end a read that waits for the client. Once stop returns, client is no longer used.
func (x *exchange) endReadOnAbort(client *http.ResponseController) (stop func()) {
	done := make(chan struct{})
	cancel := x.call.AfterAbort(func() {
		defer close(done)
		contain.Run(func() { _ = client.SetReadDeadline(time.Now()) }, nil) // fails only if it is closed already
	})
	return func() {
		isCancelled := cancel()
		if !isCancelled {
			<-done
		}
	}
}
