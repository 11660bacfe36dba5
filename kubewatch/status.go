package kubewatch

import (
	"cmp"
	"net/netip"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"tailscale.com/net/tsaddr"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/manifest"
)

const (
	connectorReady = "ConnectorReady"
	serviceReady   = "tsappliance.io/Ready"
)

// status holds our fields of any of the three kinds.
type status struct {
	LoadBalancer *loadBalancer      `json:"loadBalancer,omitempty"`
	DNAT         string             `json:"dnat,omitempty"`
	SubnetRoutes string             `json:"subnetRoutes,omitempty"`
	IsExitNode   *bool              `json:"isExitNode,omitempty"`
	Hostname     string             `json:"hostname,omitempty"`
	TailnetIPs   []string           `json:"tailnetIPs,omitempty"`
	Conditions   []metav1.Condition `json:"conditions,omitempty"`
}

// loadBalancer writes an empty list rather than none, which also clears what some
// other writer left. An Ingress's entries are a subset of a Service's.
type loadBalancer struct {
	Ingress []corev1.LoadBalancerIngress `json:"ingress"`
}

func newLoadBalancer(entries ...corev1.LoadBalancerIngress) *loadBalancer {
	return &loadBalancer{append([]corev1.LoadBalancerIngress{}, entries...)}
}

// observedStatus returns our fields as the object has them.
func observedStatus(o *manifest.Object) *status {
	own := func(conditions []metav1.Condition, kind string) []metav1.Condition {
		if c := meta.FindStatusCondition(conditions, kind); c != nil {
			return []metav1.Condition{*c}
		}
		return nil
	}
	s := new(status)
	switch value := o.Value.(type) {
	case *networkingv1.Ingress:
		s.LoadBalancer = newLoadBalancer()
		for _, e := range value.Status.LoadBalancer.Ingress {
			entry := corev1.LoadBalancerIngress{IP: e.IP, Hostname: e.Hostname}
			for _, p := range e.Ports {
				entry.Ports = append(entry.Ports, corev1.PortStatus(p))
			}
			s.LoadBalancer.Ingress = append(s.LoadBalancer.Ingress, entry)
		}
	case *corev1.Service:
		if s.Conditions = own(value.Status.Conditions, serviceReady); holdsAddress(value) {
			s.LoadBalancer = newLoadBalancer(value.Status.LoadBalancer.Ingress...)
		}
	case *manifest.Connector:
		c := value.Status
		*s = status{nil, c.DNAT, c.SubnetRoutes, &c.IsExitNode, c.Hostname, c.TailnetIPs, own(c.Conditions, connectorReady)}
	}
	return s
}

// holdsAddress reports whether the API server lets svc's status hold an address.
func holdsAddress(svc *corev1.Service) bool { return svc.Spec.Type == corev1.ServiceTypeLoadBalancer }

// names reports whether the status was written for the node fqdn.
func (s *status) names(fqdn string) bool {
	return s.LoadBalancer != nil && slices.ContainsFunc(s.LoadBalancer.Ingress, func(e corev1.LoadBalancerIngress) bool { return e.Hostname == fqdn }) ||
		len(s.Conditions) > 0 && strings.HasPrefix(s.Conditions[0].Message, fqdn+": ")
}

// heldByAnother reports whether the status has an address that is not a tailnet's.
func (s *status) heldByAnother(at place) bool {
	return s.LoadBalancer != nil && slices.ContainsFunc(s.LoadBalancer.Ingress, func(e corev1.LoadBalancerIngress) bool {
		addr, _ := netip.ParseAddr(e.IP)
		return (e.Hostname == "" || e.Hostname != at.hostname) && !slices.Contains(at.claimed, addr) && !strings.HasSuffix(e.Hostname, ".ts.net") && !tsaddr.IsTailscaleIP(addr)
	})
}

// served is one object's share of a Plan.
type served struct {
	accepted bool
	// named is set if a host name leads to one of its rules: its own, or the site's.
	named  bool
	sites  []*exposure.Site
	ports  []corev1.PortStatus
	dnat   string
	routes []string
	exit   bool
	fault  *exposure.Problem // its first
}

func (s *served) accept(site *exposure.Site) {
	if s.accepted = true; !slices.Contains(s.sites, site) {
		s.sites = append(s.sites, site)
	}
}

// addRule takes a rule that clients can reach. A redirect alone earns no address, since it leads nowhere.
func (s *served) addRule(site *exposure.Site, r exposure.Rule) {
	port := corev1.PortStatus{Port: int32(r.Port), Protocol: corev1.ProtocolTCP}
	if !slices.Contains(s.ports, port) {
		s.ports = append(s.ports, port)
	}
	if r.Reply != exposure.RedirectToHTTPS {
		s.accept(site)
		s.named = s.named || r.Host != "" || site.OwnersOf(site.FQDN).AdmitHostless(r.Origin.Object)
	}
}

func shares(report exposure.Report) map[string]served {
	all := map[string]served{}
	edit := func(origin exposure.Origin, change func(*served)) {
		s := all[origin.Object]
		change(&s)
		all[origin.Object] = s
	}
	plan := report.Plan
	for _, site := range plan.Sites() {
		for _, l := range site.Listeners {
			for _, r := range l.Rules {
				if r.Reply != exposure.Deny && site.Reaches(r.Rule) {
					edit(r.Origin, func(s *served) { s.addRule(site, r.Rule) })
				}
			}
		}
		for _, f := range site.Forwards {
			edit(f.Origin, func(s *served) {
				s.accept(site)
				if f.Port == 0 {
					s.dnat = f.Backend[0].String()
				}
			})
		}
	}
	for _, r := range plan.Routes {
		edit(r.Origin, func(s *served) {
			s.accepted = true
			if r.Prefix.Bits() == 0 {
				s.exit = true
			} else {
				s.routes = append(s.routes, r.Prefix.String())
			}
		})
	}
	for _, p := range report.Problems {
		if !p.Warning {
			edit(p.Origin, func(s *served) { s.fault = cmp.Or(s.fault, &p) })
		}
	}
	return all
}

// desiredStatus rests on the Plan alone. observed gives only a condition's age.
func desiredStatus(o *manifest.Object, at place, share served, observed *status) *status {
	live := share.accepted && len(at.addrs) > 0
	s := new(status)
	switch value := o.Value.(type) {
	case *networkingv1.Ingress:
		s.LoadBalancer = newLoadBalancer()
		if live {
			entry := corev1.LoadBalancerIngress{IP: at.addressLike(""), Ports: share.ports}
			if share.named { // otherwise the name leads to another object
				entry.Hostname = at.hostname
			}
			s.LoadBalancer = newLoadBalancer(entry)
		}
	case *corev1.Service:
		if holdsAddress(value) {
			s.LoadBalancer = newLoadBalancer()
		}
		if holdsAddress(value) && live {
			// In any other mode, kube-proxy would capture the tailnet address.
			s.LoadBalancer = newLoadBalancer(corev1.LoadBalancerIngress{
				Hostname: at.hostname, IP: at.addressLike(value.Spec.ClusterIP), IPMode: new(corev1.LoadBalancerIPModeProxy),
			})
		}
		s.Conditions = readiness(o, at, share, observed, serviceReady, "Exposed", "Pending")
	case *manifest.Connector:
		if s.IsExitNode = new(live && share.exit); live {
			s.SubnetRoutes, s.Hostname = strings.Join(share.routes, ","), at.hostname
			for _, addr := range at.addrs {
				s.TailnetIPs = append(s.TailnetIPs, addr.String())
			}
		}
		if live && o.Kind == manifest.KindConnector { // the operator's CRD has no such field
			s.DNAT = share.dnat
		}
		s.Conditions = readiness(o, at, share, observed, connectorReady, "ConnectorCreated", "ConnectorCreating")
	}
	return s
}

func readiness(o *manifest.Object, at place, share served, observed *status, kind, ready, pending string) []metav1.Condition {
	c := metav1.Condition{Type: kind, Status: metav1.ConditionFalse, ObservedGeneration: o.Value.GetGeneration()}
	switch {
	case share.fault != nil:
		c.Reason, c.Message = string(share.fault.Reason), describe(*share.fault)
	case !at.joined:
		c.Reason, c.Message = pending, "the node is not logged in; see the pod's status"
	case !share.accepted:
		c.Reason, c.Message = string(exposure.RuleConflict), "an older object exposes all that this one asks for"
	case len(at.addrs) == 0:
		c.Reason, c.Message = pending, "no replica serves it yet"
	default:
		c.Status, c.Reason, c.Message = metav1.ConditionTrue, ready, "on the tailnet"
	}
	c.Message = at.name + ": " + c.Message
	conditions := slices.Clone(observed.Conditions)
	meta.SetStatusCondition(&conditions, c)
	return conditions
}

// describe words a Problem for the object that it is about.
func describe(p exposure.Problem) string {
	const limit = 1024 // the API server's, for an Event
	text := strings.TrimPrefix(p.Field+": "+p.Message+"; "+p.Cure, ": ")
	return strings.ToValidUTF8(text[:min(len(text), limit)], "")
}
