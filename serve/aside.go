package serve

import (
	"bytes"
	"context"
	"errors"
	"io"
	"maps"
	"math/rand/v2"
	"net/http"
	"time"

	"github.com/tsappliance/tsappliance/internal/contain"
	"github.com/tsappliance/tsappliance/internal/web/httpclient"
)

const (
	// asideTimeout bounds a request to a mirror or to an authentication service.
	asideTimeout = 10 * time.Second
	// A request with a longer body, or one of unknown length, is not mirrored.
	longestMirrored = 64 << 10
	maxMirrored     = 256
)

var errTimeout = errors.New("the backend took longer than the rule allows")

// deaf is the Listener of a request whose answer goes to no client.
type deaf struct{}

func (deaf) Interim(int, http.Header) {}
func (deaf) Waiting()                 {}

// copyOf returns a Call for an authentication service, with the header that a backend would get, and no body.
func (x *exchange) copyOf(r *http.Request, target string) *httpclient.Call {
	header := r.Header.Clone()
	cleanRequest(header)
	maps.DeleteFunc(header, func(name string, _ []string) bool {
		return name == "Content-Length" || name == "Expect" || x.isOursToSet(name)
	})
	return &httpclient.Call{
		Request: &http.Request{Method: r.Method, Host: r.Host, Header: header, ProtoMajor: 1, ProtoMinor: 1},
		Target:  target, Fields: x.describeCaller(r.Host), Client: x.caller.addr.Addr(), Session: &x.conn.authSession, Listener: deaf{},
	}
}

// sendAside drops the answer's body. The caller then calls Finish.
func (s *Server) sendAside(group *httpclient.Group, call *httpclient.Call) error {
	ctx, cancel := context.WithTimeout(s.ctx, asideTimeout)
	defer cancel()
	defer context.AfterFunc(ctx, contain.Func(func() { call.Abort(errTimeout) }, nil))()
	err := group.Do(call)
	if err == nil {
		_, _ = io.CopyN(io.Discard, call, longestMirrored) // only so that the connection can be kept
	}
	return err
}

// mirror is for a request that is ready to be sent. It may wait for the body.
func (s *Server) mirror(x *exchange) {
	r := x.call.Request
	if r.ContentLength < 0 || r.ContentLength > longestMirrored || x.call.Upgrade != "" {
		return
	}
	var body []byte
	if x.call.Body != nil {
		body, _ = io.ReadAll(x.call.Body) // a failure comes again, to whoever reads on
		x.call.Body = io.MultiReader(bytes.NewReader(body), x.call.Body)
	}
	for i, mirror := range x.route.Filters.Edits.Mirrors {
		if int64(len(body)) != r.ContentLength || rand.Float64() >= mirror.Share {
			continue
		}
		call := &httpclient.Call{
			Request: &http.Request{Method: r.Method, Host: r.Host, Header: r.Header.Clone(), ContentLength: r.ContentLength, ProtoMajor: r.ProtoMajor},
			Target:  x.call.Target, Fields: x.call.Fields, Session: &x.conn.mirrorSession, Listener: deaf{},
		}
		if len(body) > 0 {
			call.Body = bytes.NewReader(body)
		}
		s.startMirror(x.route.mirrors[i], call, requestCost+len(body))
	}
}

// startMirror drops a copy for which there is no room.
func (s *Server) startMirror(group *httpclient.Group, call *httpclient.Call, cost int) {
	if s.mirrored.Add(1) > maxMirrored || s.memory.NearlyFull() || !s.memory.Admit(cost) {
		s.mirrored.Add(-1)
		return
	}
	go func() { // Close ends it
		defer s.mirrored.Add(-1)
		defer s.memory.Leave(cost)
		defer contain.Connection(nil)
		defer call.Finish()
		_ = s.sendAside(group, call) // nobody waits for it
	}()
}
