package serve

import (
	"bytes"
	"io"
	"math/rand/v2"
	"net/http"

	"github.com/tsappliance/tsappliance/internal/contain"
	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/flow/limit"
	"github.com/tsappliance/tsappliance/internal/web/httpclient"
)

const (
	// A request with a longer body, or one of unknown length, is not mirrored.
	longestMirrored = 64 << 10
	maxMirrored     = 256
)

// mirrorStage sends copies of some requests to other backends. It has a group for each Mirror.
type mirrorStage struct {
	passes
	groups []*httpclient.Group
}

func (b builder) mirrorStage(mirrors []exposure.Mirror) stage {
	if len(mirrors) == 0 {
		return nil
	}
	var m mirrorStage
	for _, mirror := range mirrors {
		m.groups = append(m.groups, b.group(mirror.Backend))
	}
	return m
}

// begin may wait for the body.
func (m mirrorStage) begin(x *exchange) (end func(), _ error) {
	r := x.call.Request
	if r.ContentLength < 0 || r.ContentLength > longestMirrored || x.call.Upgrade != "" {
		return nil, nil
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
			Target:  x.call.Target, Fields: x.call.Fields, ID: x.call.ID, Session: &x.conn.mirrorSession, Listener: deaf{},
		}
		if len(body) > 0 {
			call.Body = bytes.NewReader(body)
		}
		x.server.startMirror(m.groups[i], call, x.owner, requestCost+len(body))
	}
	return nil, nil
}

// startMirror drops a copy for which there is no room.
func (s *Server) startMirror(group *httpclient.Group, call *httpclient.Call, owner limit.Owner, cost int) {
	charge, giveWay := new(limit.Charge), limit.Ender(func() { call.Abort(errGaveWay) })
	if s.mirrored.Add(1) > maxMirrored || s.memory.NearlyFull() || !s.memory.Admit(charge, owner, giveWay, cost) {
		s.mirrored.Add(-1)
		return
	}
	go func() { // Close ends it
		defer s.mirrored.Add(-1)
		defer charge.Release()
		defer contain.Connection(nil)
		defer call.Finish()
		_ = s.subrequest(group, call) // nobody waits for it
	}()
}
