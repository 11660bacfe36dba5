package manifest

import (
	"cmp"
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"reflect"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/net/http/httpguts"
	corev1 "k8s.io/api/core/v1"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/kube"
)

const (
	annotationBodySize        = nginx + "proxy-body-size"
	annotationConnectTimeout  = nginx + "proxy-connect-timeout"
	annotationSendTimeout     = nginx + "proxy-send-timeout"
	annotationReadTimeout     = nginx + "proxy-read-timeout"
	annotationBuffering       = nginx + "proxy-request-buffering"
	annotationCustomHeaders   = nginx + "custom-headers"
	annotationForwardedPrefix = nginx + "x-forwarded-prefix"
	annotationUpstreamHost    = nginx + "upstream-vhost"
	annotationHashBy          = nginx + "upstream-hash-by"
	annotationHSTS            = "tsappliance.io/hsts"
)

// httpSettings are what an Ingress, a Gateway and a route can all say about their requests and backends.
type httpSettings struct {
	edits  exposure.Edits
	cookie exposure.AffinityCookie
	scheme exposure.Scheme
	tls    exposure.BackendTLS
	// isBroken is set if a backend would not get the requests that are meant for it.
	isBroken bool
}

func (a annotations) readHTTPSettings() (s httpSettings) {
	if len(a.object.Value.GetAnnotations()) == 0 {
		return s
	}
	breakWith := func(key string, err error) {
		if err != nil {
			s.isBroken = true
			a.add(exposure.ProblemFrom(a.origin(key), a.reason, err))
		}
	}
	own := exposure.Edits{
		Limits: exposure.Limits{
			BodyBytes: a.readBodySize(), Connect: a.readTimeout(annotationConnectTimeout),
			Send: a.readTimeout(annotationSendTimeout), Read: a.readTimeout(annotationReadTimeout),
		},
		BuffersBody: a.isOn(annotationBuffering), HSTS: a.readHSTS(),
	}
	var err error
	own.Host, err = parseHostTemplate(a.text(annotationUpstreamHost))
	breakWith(annotationUpstreamHost, err)
	own.HashBy, err = exposure.ParseTemplate(a.text(annotationHashBy))
	breakWith(annotationHashBy, err)
	if prefix := a.text(annotationForwardedPrefix); prefix != "" {
		breakWith(annotationForwardedPrefix, setHeader(&own.Request, "X-Forwarded-Prefix", prefix))
	}
	custom, err := a.readCustomHeaders()
	breakWith(annotationCustomHeaders, err)
	s.edits = joinEdits(joinEdits(joinEdits(own, a.snippet(annotationServerSnippet)), a.snippet(annotationSnippet)), custom)

	s.cookie = a.affinityCookie()
	s.scheme, _ = schemeNamed(cmp.Or(
		a.oneOf(annotationBackendProtocol, "http", "h2c", "https"), a.oneOf(annotationNginxProtocol, "http", "https", "grpc", "grpcs")))
	var isUsable bool
	s.tls, isUsable = a.readBackendTLS()
	s.isBroken = s.isBroken || !isUsable
	return s
}

// joinEdits returns those of inner, on top of what httpSettings give outer. Neither can widen a limit of the other's.
func joinEdits(outer, inner exposure.Edits) exposure.Edits {
	inner.Request, inner.Answer = outer.Request.Then(inner.Request), outer.Answer.Then(inner.Answer)
	inner.Host, inner.HashBy, inner.HSTS = cmp.Or(inner.Host, outer.Host), cmp.Or(inner.HashBy, outer.HashBy), cmp.Or(inner.HSTS, outer.HSTS)
	inner.Limits, inner.BuffersBody = inner.Limits.Inside(outer.Limits), inner.BuffersBody || outer.BuffersBody
	return inner
}

// orNil returns nil for Edits that change nothing.
func orNil(edits exposure.Edits) *exposure.Edits {
	if reflect.ValueOf(edits).IsZero() {
		return nil
	}
	return &edits
}

// inside returns a route's settings under its Gateway's.
func (s httpSettings) inside(gateway httpSettings) httpSettings {
	return httpSettings{
		edits: joinEdits(gateway.edits, s.edits), cookie: cmp.Or(s.cookie, gateway.cookie), scheme: cmp.Or(s.scheme, gateway.scheme),
		tls: joinBackendTLS(gateway.tls, s.tls), isBroken: s.isBroken || gateway.isBroken,
	}
}

// applyTo fills in how to speak to a Service's port, whose own word on that is in b. cookiePath is for a cookie that names none.
func (s httpSettings) applyTo(b *exposure.Backend, service kube.Ref, port corev1.ServicePort, serverName, cookiePath string) {
	b.Service, b.Port, b.Scheme = service.Name, uint16(port.Port), cmp.Or(s.scheme, b.Scheme)
	if s.tls.CA != "" {
		b.Scheme = exposure.HTTPS // whoever names an authority expects TLS
	}
	if b.Scheme == exposure.HTTPS {
		b.TLS = s.tls
		b.TLS.ServerName = cmp.Or(s.tls.ServerName, serverName, service.Name+"."+service.Namespace+".svc")
	}
	if s.cookie.Name != "" {
		b.Cookie = s.cookie
		b.Cookie.Path = cmp.Or(s.cookie.Path, (&url.URL{Path: cookiePath}).EscapedPath())
	}
}

// isOn takes nginx's words and Kubernetes'. YAML makes one of the other.
func (a annotations) isOn(key string) bool {
	value := a.oneOf(key, "on", "off", "true", "false")
	return value == "on" || value == "true"
}

var sizePattern = regexp.MustCompile(`^(\d{1,12})([kmg]?)(?:i|b|ib)?$`)

func (a annotations) readBodySize() int64 {
	const nginxDefault, most = 1 << 20, 1 << 32
	text, isSet := a.lookup(annotationBodySize)
	found := sizePattern.FindStringSubmatch(strings.ToLower(text))
	if !isSet {
		return 0
	} else if found == nil {
		a.report(a.origin(annotationBodySize), a.reason, fmt.Sprintf("%.40q is not a size, so bodies are held to 1m as nginx holds them", text),
			"write one such as 50m, or 0 for no limit")
		return nginxDefault
	}
	number, _ := strconv.ParseInt(found[1], 10, 64) // twelve digits fit
	if found[2] == "" {
		return number
	}
	return min(number, most) << (10 * (1 + strings.Index("kmg", found[2])))
}

// readTimeout takes seconds, as nginx does, or a number with its unit.
func (a annotations) readTimeout(key string) time.Duration {
	const shortest = 100 * time.Millisecond
	text, isSet := a.lookup(key)
	if !isSet {
		return 0
	}
	if seconds, err := strconv.ParseUint(text, 10, 32); err == nil {
		return time.Duration(seconds) * time.Second
	}
	timeout, err := time.ParseDuration(text)
	if err != nil || timeout != 0 && timeout < shortest {
		a.report(a.origin(key), a.reason, fmt.Sprintf("%.40q is not a time of %v or more, so it has no effect", text, shortest), "write seconds, such as 60")
		return 0
	}
	return timeout
}

var hstsValue = regexp.MustCompile(`(?i)^max-age=\d{1,10}( *; *(includeSubDomains|preload))*$`)

func (a annotations) readHSTS() string {
	switch text := a.text(annotationHSTS); {
	case strings.EqualFold(text, "true"):
		return "max-age=31536000"
	case hstsValue.MatchString(text):
		return text
	case !isOff(text):
		a.report(a.origin(annotationHSTS), a.reason, fmt.Sprintf("%.100q is not understood, so none is sent", text),
			`write "true", or one such as max-age=300; includeSubDomains`)
	}
	return ""
}

// ownRef reads NAME or NAMESPACE/NAME. Like ingress-nginx, it lets no object read another namespace's.
func (a annotations) ownRef(key string, kind kube.Kind) (kube.Ref, error) {
	name := strings.TrimPrefix(a.text(key), a.object.Namespace+"/")
	if name == "" || strings.Contains(name, "/") {
		return kube.Ref{}, exposure.Mistakef("no %s of this namespace is named", kind.Info().Name).Cure("name one of %s", a.object.Namespace)
	}
	return kube.Ref{Kind: kind, Namespace: a.object.Namespace, Name: name}, nil
}

// headersIn returns the entries of the ConfigMap that an annotation names, if it is set.
func (a annotations) headersIn(key string) (map[string]string, error) {
	if a.text(key) == "" {
		return nil, nil
	}
	ref, err := a.ownRef(key, kube.KindConfigMap)
	if err != nil {
		return nil, err
	}
	o := a.find(ref)
	if o == nil || !a.sound(o) {
		return nil, exposure.Mistakef("the ConfigMap %q is missing or unreadable", ref.Name).Cure("create it, and in the chart name it in configMaps")
	}
	headers := o.Value.(*corev1.ConfigMap).Data
	if len(headers) > maxHeaderChanges {
		return nil, exposure.Mistakef("the ConfigMap %q has more than %d headers", ref.Name, maxHeaderChanges).Cure("keep fewer")
	}
	return headers, nil
}

// readCustomHeaders takes each value as it stands, as nginx does.
func (a annotations) readCustomHeaders() (edits exposure.Edits, err error) {
	headers, err := a.headersIn(annotationCustomHeaders)
	for _, name := range slices.Sorted(maps.Keys(headers)) {
		value := strings.Join(strings.Fields(headers[name]), " ")
		err = cmp.Or(err, checkHeader(name, value))
		if httpguts.ValidHeaderFieldValue(value) {
			edits.Answer.Set = append(edits.Answer.Set, exposure.Header{Name: http.CanonicalHeaderKey(name), Value: exposure.Template(value)})
		}
	}
	if err != nil {
		return exposure.Edits{}, err
	}
	return edits, nil
}
