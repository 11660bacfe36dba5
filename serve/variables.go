package serve

import (
	"encoding/binary"
	"encoding/hex"
	"math/rand/v2"
	"net/http"
	"net/url"
	"path"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/net/http/httpguts"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/web/httpclient"
)

// wholeURL is what the client has asked for.
var wholeURL = exposure.VariableScheme.Template() + "://" + exposure.VariableHostHeader.Template() + exposure.VariableURI.Template()

// fillURL escapes what a request would bring into a URL.
func (x *exchange) fillURL(t exposure.Template) string {
	return t.Fill(func(v exposure.Variable) string { return exposure.EscapeTarget(x.value(v)) })
}

// fillHeader escapes a value that would break out of its field.
func (x *exchange) fillHeader(t exposure.Template) string {
	return t.Fill(func(v exposure.Variable) string {
		value := x.value(v)
		if !httpguts.ValidHeaderFieldValue(value) {
			return exposure.EscapeTarget(value)
		}
		return value
	})
}

// value returns "" for what the request does not have.
func (x *exchange) value(v exposure.Variable) string {
	r := x.request
	_, query, _ := strings.Cut(r.RequestURI, "?")
	switch v {
	case exposure.VariableScheme:
		return x.scheme()
	case exposure.VariableHTTPS:
		return textIf(x.tls, "on")
	case exposure.VariableHost:
		return x.host
	case exposure.VariableHostHeader:
		return r.Host
	case exposure.VariablePort:
		return strconv.Itoa(int(x.caller.dialled.Port()))
	case exposure.VariableProtocol:
		return r.Proto
	case exposure.VariableMethod:
		return r.Method
	case exposure.VariableURI:
		return exposure.EscapeTarget(x.requestURI())
	case exposure.VariableEscapedURI:
		return url.QueryEscape(x.value(exposure.VariableURI))
	case exposure.VariablePath:
		return cleanPath(exposure.DecodePath(x.path))
	case exposure.VariableQuery:
		return query
	case exposure.VariableQueryMark:
		return textIf(query != "", "?")
	case exposure.VariableClient:
		return x.caller.addr.Addr().String()
	case exposure.VariableClientPort:
		return strconv.Itoa(int(x.caller.addr.Port()))
	case exposure.VariableUser: // nginx takes any client's word for it
		return x.user
	case exposure.VariableRequestID:
		return string(x.id)
	case exposure.VariableNamespace:
		return x.route.Origin.Namespace()
	case exposure.VariableObject:
		return path.Base(x.route.Origin.Object)
	case exposure.VariableService, exposure.VariableServicePort:
		return x.backendValue(v)
	}
	if name, isHeader := strings.CutPrefix(string(v), exposure.HeaderVariables); isHeader {
		return x.headerValue(http.CanonicalHeaderKey(strings.ReplaceAll(name, "_", "-")))
	}
	if name, isCookie := strings.CutPrefix(string(v), exposure.CookieVariables); isCookie {
		return valueIn(strings.Join(r.Header["Cookie"], ";"), ";", name)
	}
	if name, isParameter := strings.CutPrefix(string(v), exposure.QueryVariables); isParameter {
		return valueIn(query, "&", name)
	}
	return x.certificate.value(v)
}

func textIf(holds bool, text string) string {
	if !holds {
		return ""
	}
	return text
}

// cleanPath keeps a last slash.
func cleanPath(decoded string) string {
	clean := path.Clean(decoded)
	return clean + textIf(clean != "/" && strings.HasSuffix(decoded, "/"), "/")
}

func (x *exchange) backendValue(v exposure.Variable) string {
	backend := x.backend
	if backend == nil && len(x.route.backends) > 0 {
		backend = &x.route.backends[0]
	}
	switch {
	case backend == nil:
		return ""
	case v == exposure.VariableService:
		return backend.Service
	}
	return strconv.Itoa(int(backend.Port))
}

// valueIn finds the first NAME=VALUE of a list, whatever the name's case, and leaves the value as it is.
func valueIn(list, separator, name string) string {
	for pair := range strings.SplitSeq(list, separator) {
		if key, value, _ := strings.Cut(strings.TrimSpace(pair), "="); strings.EqualFold(key, name) {
			return value
		}
	}
	return ""
}

// headerValue never gives a client's word for a field that is ours to set, nor a password that is another namespace's.
func (x *exchange) headerValue(name string) string {
	switch {
	case name == "Authorization" && x.hasOthersPassword():
		return ""
	case name == "Authorization" && x.authorization != "":
		return x.authorization
	case name == "Upgrade" && x.call.Upgrade != "":
		return x.call.Upgrade
	case name == httpclient.IDField:
		return string(x.id)
	case name == "Cookie":
		return strings.Join(x.request.Header[name], "; ")
	case !x.isOursToSet(name):
		return strings.Join(x.request.Header[name], ", ")
	}
	for _, field := range slices.Concat(x.vouched, x.describeCaller(x.request.Host)) {
		if field.Name == name {
			return field.Value
		}
	}
	return ""
}

// hasOthersPassword reports whether a password is asked for by another namespace than the one that would get it.
func (x *exchange) hasOthersPassword() bool {
	reader := x.route.Origin.Namespace()
	if x.checking != nil {
		reader = x.checking.namespace
	}
	return slices.ContainsFunc(x.checks, func(c *check) bool { return c.Basic != nil && c.namespace != reader })
}

// requestURI returns the path and the query, even of a target that was a whole URL.
func (x *exchange) requestURI() string {
	if _, query, hasQuery := strings.Cut(x.request.RequestURI, "?"); hasQuery {
		return x.path + "?" + query
	}
	return x.path
}

func (x *exchange) scheme() string {
	if x.tls {
		return "https"
	}
	return "http"
}

// takeID keeps the ID that a client has given its request, as nginx does, or else makes one.
func (x *exchange) takeID() {
	const longest = 128
	if given := x.request.Header[httpclient.IDField]; given != nil {
		delete(x.request.Header, httpclient.IDField)
		if given[0] != "" && len(given[0]) <= longest {
			x.id = append(x.idRoom[:0], given[0]...)
			return
		}
	}
	var random [len(x.idRoom) / 2]byte
	binary.LittleEndian.PutUint64(random[:], rand.Uint64())
	binary.LittleEndian.PutUint64(random[8:], rand.Uint64())
	x.id = hex.AppendEncode(x.idRoom[:0], random[:])
}
