package serve

import (
	"context"
	"io"
	"maps"
	"net/http"
	"time"

	"github.com/tsappliance/tsappliance/internal/contain"
	"github.com/tsappliance/tsappliance/internal/web/httpclient"
)

// subrequestTimeout bounds a request to a mirror or to an authentication service.
const subrequestTimeout = 10 * time.Second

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
		Target:  target, Fields: x.describeCaller(r.Host), ID: x.id, Client: x.caller.addr.Addr(), Session: &x.conn.authSession, Listener: deaf{},
	}
}

// subrequest sends a request of our own, and drops the answer's body. Finish must follow.
func (s *Server) subrequest(group *httpclient.Group, call *httpclient.Call) error {
	ctx, cancel := context.WithTimeout(s.ctx, subrequestTimeout)
	defer cancel()
	defer context.AfterFunc(ctx, contain.Func(func() { call.Abort(httpclient.ErrTimeout) }, nil))()
	err := group.Do(call)
	if err == nil {
		_, _ = io.CopyN(io.Discard, call, longestMirrored) // only so that the connection can be kept
	}
	return err
}
