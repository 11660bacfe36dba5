package tailnet

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"errors"
	"net/http"
	"net/http/httptest"
	"reflect"
	"slices"
	"strings"
	"time"

	"tailscale.com/tailcfg"
	"tailscale.com/tstest/integration/testcontrol"
	"tailscale.com/util/zstdframe"
)

// SilenceOpenStreams loses every further map on the streams that are open now, as
// headscale does to a node that falls behind. A new stream works.
func (t *Tailnet) SilenceOpenStreams() { t.silencings.Add(1) }

// KeepApart hides from each other the nodes whose names begin with prefix, as access rules would.
func (t *Tailnet) KeepApart(prefix string) { t.apart.Store(&prefix) }

func (t *Tailnet) isApart(name string) bool {
	prefix := t.apart.Load()
	return prefix != nil && strings.HasPrefix(name, *prefix)
}

// editMaps describes a node to itself as hosted control does: without its HomeDERP, and with
// every approved route in its AllowedIPs. The control server has a hook only for the first map of a
// stream, so this wraps the handler that it serves inside each encrypted connection.
func (t *Tailnet) editMaps(control *testcontrol.Server) error {
	// The first request makes that handler.
	control.ServeHTTP(httptest.NewRecorder(), httptest.NewRequest(http.MethodGet, "/generate_204", nil))
	field := reflect.ValueOf(control).Elem().FieldByName("mux")
	if !field.IsValid() || field.Type() != reflect.TypeFor[*http.ServeMux]() {
		return errors.New("the control server no longer keeps its handler in the field mux")
	}
	mux := (**http.ServeMux)(field.Addr().UnsafePointer())
	inner, outer := *mux, http.NewServeMux()
	outer.Handle("/", inner)
	outer.HandleFunc("/machine/map", func(w http.ResponseWriter, r *http.Request) {
		before := t.silencings.Load()
		silenced := func() bool { return t.silencings.Load() != before }
		inner.ServeHTTP(&mapWriter{ResponseWriter: w, tailnet: t, silenced: silenced}, r)
	})
	*mux = outer
	return nil
}

// mapWriter edits a stream of maps, each of which follows its length.
type mapWriter struct {
	http.ResponseWriter
	tailnet *Tailnet
	// failed is set if the body is the text of an error.
	failed   bool
	pending  []byte
	silenced func() bool
	last     []byte
}

func (w *mapWriter) WriteHeader(code int) {
	w.failed = code != http.StatusOK
	w.ResponseWriter.WriteHeader(code)
}

func (w *mapWriter) Flush() {
	_ = http.NewResponseController(w.ResponseWriter).Flush() // the next write fails too
}

func (w *mapWriter) Write(p []byte) (int, error) {
	const lengthSize, longestKeepAlive = 4, 100
	if w.failed {
		return w.ResponseWriter.Write(p)
	}
	w.pending = append(w.pending, p...)
	for len(w.pending) >= lengthSize {
		end := lengthSize + int(binary.LittleEndian.Uint32(w.pending))
		if len(w.pending) < end {
			break
		}
		message, err := w.tailnet.editSelf(w.pending[lengthSize:end])
		if err != nil {
			return 0, err
		}
		w.pending = w.pending[end:]
		if w.silenced() {
			continue
		}
		// The server makes each node a whole map for every change, where hosted control says only what the node can see.
		if w.tailnet.apart.Load() != nil && len(message) > longestKeepAlive && bytes.Equal(message, w.last) {
			time.Sleep(5 * time.Second) // meanwhile it joins the changes into one
			continue
		}
		w.last = bytes.Clone(message)
		_, err = w.ResponseWriter.Write(append(binary.LittleEndian.AppendUint32(nil, uint32(len(message))), message...))
		if err != nil {
			return 0, err
		}
	}
	return len(p), nil
}

// editSelf edits the JSON itself, in which an empty list and a missing one differ.
func (t *Tailnet) editSelf(message []byte) ([]byte, error) {
	if !bytes.HasPrefix(message, []byte("{")) {
		plain, err := zstdframe.AppendDecode(nil, message)
		if err != nil {
			return nil, err
		}
		plain, err = t.editSelf(plain)
		return zstdframe.AppendEncode(nil, plain, zstdframe.FastestCompression), err
	}
	var response, self map[string]json.RawMessage
	err := json.Unmarshal(message, &response)
	if err != nil || response["Node"] == nil {
		return message, err
	}
	var node tailcfg.Node
	err = errors.Join(json.Unmarshal(response["Node"], &self), json.Unmarshal(response["Node"], &node))
	if err != nil {
		return nil, err
	}
	self["AllowedIPs"], err = json.Marshal(append(node.AllowedIPs, t.standbyRoutes(node.Key)...))
	if err != nil {
		return nil, err
	}
	if t.isApart(node.Name) && response["Peers"] != nil {
		delete(response, "ControlTime")
		if response["Peers"], err = t.withoutApart(response["Peers"]); err != nil {
			return nil, err
		}
	}
	delete(self, "HomeDERP")
	response["Node"], err = json.Marshal(self)
	if err != nil {
		return nil, err
	}
	return json.Marshal(response)
}

func (t *Tailnet) withoutApart(peers json.RawMessage) (json.RawMessage, error) {
	var all []json.RawMessage
	if err := json.Unmarshal(peers, &all); err != nil {
		return nil, err
	}
	return json.Marshal(slices.DeleteFunc(all, func(text json.RawMessage) bool {
		var peer struct{ Name string }
		return json.Unmarshal(text, &peer) == nil && t.isApart(peer.Name)
	}))
}
