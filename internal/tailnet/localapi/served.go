package localapi

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"

	"tailscale.com/ipn"
	"tailscale.com/tailcfg"
	"tailscale.com/util/mak"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// Served tells the node's Plan as a serve config, so that `tailscale serve status` shows what is in force,
// and not what a file asks for. It follows the Plan as one of the appliance's Recorders.
type Served struct{ plan atomic.Pointer[exposure.Plan] }

// Run only waits, since a Plan is translated when a caller asks.
func (*Served) Run(ctx context.Context, _ func()) error {
	<-ctx.Done()
	return nil
}

// Record keeps the Plan.
func (s *Served) Record(report exposure.Report) []exposure.Problem {
	s.plan.Store(report.Plan)
	return nil
}

func (s *Served) ServeHTTP(w http.ResponseWriter, _ *http.Request) {
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(serveConfigOf(s.plan.Load())) // fails only if the caller has gone
}

// serveConfigOf leaves out what that format cannot say, such as UDP and the forwarding of all ports.
func serveConfigOf(plan *exposure.Plan) *ipn.ServeConfig {
	config := new(ipn.ServeConfig)
	if plan == nil || len(plan.Addrs) == 0 {
		return config
	}
	own := siteConfig(plan, &plan.PlannedSite)
	config.TCP, config.Web = own.TCP, own.Web
	for _, port := range plan.FunnelPorts() {
		mak.Set(&config.AllowFunnel, hostPort(plan.FQDN, port), true)
	}
	for i := range plan.VIPs {
		if site := &plan.VIPs[i]; site.VIP.Service != "" {
			mak.Set(&config.Services, tailcfg.ServiceName(site.VIP.Service), siteConfig(plan, site))
		}
	}
	return config
}

func hostPort(host string, port uint16) ipn.HostPort {
	return ipn.HostPort(fmt.Sprint(host, ":", port))
}

func siteConfig(plan *exposure.Plan, site *exposure.PlannedSite) *ipn.ServiceConfig {
	config := new(ipn.ServiceConfig)
	streams := slices.Clone(site.Streams)
	for _, listener := range site.Listeners {
		streams = append(streams, listener.Streams...)
		for _, rule := range listener.Rules {
			handler := httpHandler(plan, rule.Rule)
			if handler == nil {
				continue
			}
			place := hostPort(cmp.Or(rule.Host, site.FQDN), listener.Port)
			if config.Web[place] == nil {
				mak.Set(&config.Web, place, new(ipn.WebServerConfig))
			}
			mak.Set(&config.Web[place].Handlers, cmp.Or(rule.Filters.Mount.From, rule.Match.Path, "/"), handler)
			mak.Set(&config.TCP, listener.Port, &ipn.TCPPortHandler{HTTPS: listener.TLS, HTTP: !listener.TLS})
		}
	}
	for _, stream := range streams {
		target := firstEndpoint(plan, stream.Backends)
		if stream.Protocol != exposure.TCP || stream.Port == 0 || target == "" {
			continue
		}
		handler := &ipn.TCPPortHandler{TCPForward: target, ProxyProtocol: proxyVersions[stream.ProxyProtocol]}
		if stream.TerminateTLS {
			handler.TerminateTLS = cmp.Or(stream.Host, site.FQDN)
		}
		mak.Set(&config.TCP, stream.Port, handler)
	}
	return config
}

var proxyVersions = map[exposure.ProxyProtocol]int{exposure.ProxyV1: 1, exposure.ProxyV2: 2}

// httpHandler returns nil for a rule that serves nothing.
func httpHandler(plan *exposure.Plan, rule exposure.Rule) *ipn.HTTPHandler {
	handler := new(ipn.HTTPHandler)
	switch action := rule.Action.(type) {
	case exposure.Respond:
		handler.Text = action.Text
	case exposure.Files:
		handler.Path = action.Root
	case exposure.Redirect:
		handler.Redirect = action.Location.Fill(func(v exposure.Variable) string { return redirectVariables[v] })
		if action.Code != http.StatusFound {
			handler.Redirect = fmt.Sprint(action.Code, ":", handler.Redirect)
		}
	default:
		handler.Proxy = proxyTarget(plan, rule)
		if handler.Proxy == "" {
			return nil
		}
	}
	for _, name := range rule.Filters.AppCaps {
		handler.AcceptAppCaps = append(handler.AcceptAppCaps, tailcfg.PeerCapability(name))
	}
	return handler
}

var redirectVariables = map[exposure.Variable]string{exposure.VariableHostHeader: "${HOST}", exposure.VariableURI: "${REQUEST_URI}"}

func proxyTarget(plan *exposure.Plan, rule exposure.Rule) string {
	target := firstEndpoint(plan, rule.Backends())
	if target == "" || strings.HasPrefix(target, "unix:") {
		return target
	}
	scheme := "http"
	if backend := rule.Backends()[0]; backend.Scheme == exposure.HTTPS && backend.TLS.Public {
		scheme = "https"
	} else if backend.Scheme == exposure.HTTPS {
		scheme = "https+insecure"
	}
	url := scheme + "://" + target + rule.Filters.Mount.To
	if query := rule.Filters.Mount.Query; query != "" {
		url += "?" + query
	}
	return url
}

// firstEndpoint is the only one of a handler in a serve config. It is empty if that handler is faulty.
func firstEndpoint(plan *exposure.Plan, backends []exposure.Backend) string {
	if len(backends) == 0 {
		return ""
	}
	pool := plan.Pools[backends[0].Pool]
	if pool == nil || len(pool.Endpoints) == 0 {
		return ""
	}
	return pool.Endpoints[0].String()
}
