package manifest

import (
	"cmp"
	"net/netip"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/conversion"
	gatewayv1 "sigs.k8s.io/gateway-api/apis/v1"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// Status holds the fields that we write, of any kind.
type Status struct {
	LoadBalancer *LoadBalancer      `json:"loadBalancer,omitempty"`
	DNAT         string             `json:"dnat,omitempty"`
	SubnetRoutes string             `json:"subnetRoutes,omitempty"`
	IsExitNode   *bool              `json:"isExitNode,omitempty"`
	Hostname     string             `json:"hostname,omitempty"`
	TailnetIPs   []string           `json:"tailnetIPs,omitempty"`
	Conditions   []metav1.Condition `json:"conditions,omitempty"`

	// These are of the Gateway API. A list that is set replaces the object's.
	SupportedFeatures    []gatewayv1.SupportedFeature     `json:"supportedFeatures,omitzero"`
	Addresses            []gatewayv1.GatewayStatusAddress `json:"addresses,omitzero"`
	Listeners            []gatewayv1.ListenerStatus       `json:"listeners,omitzero"`
	AttachedListenerSets *int32                           `json:"attachedListenerSets,omitempty"`
	Parents              []gatewayv1.RouteParentStatus    `json:"parents,omitzero"`
	Ancestors            []gatewayv1.PolicyAncestorStatus `json:"ancestors,omitzero"`
}

var exceptForTimes = conversion.EqualitiesOrDie(func(_, _ metav1.Time) bool { return true })

// Equal ignores when a condition changed. Either may be nil.
func (s *Status) Equal(other *Status) bool { return exceptForTimes.DeepEqual(s, other) }

// HasEntry reports whether some address of the load balancer meets a condition.
func (s *Status) HasEntry(meets func(hostname string, addr netip.Addr) bool) bool {
	return s.LoadBalancer != nil && slices.ContainsFunc(s.LoadBalancer.Ingress, func(e corev1.LoadBalancerIngress) bool {
		addr, _ := netip.ParseAddr(e.IP)
		return meets(e.Hostname, addr)
	})
}

// Subject is an object that has a status, and what a translation has found of it.
type Subject struct {
	*Object
	// Exposed is set if it is ours to serve, whether that succeeds or not.
	Exposed bool
	// egress is set for a Service that is carried into the tailnet, and verdicts for a kind of the Gateway API.
	egress   *egressState
	verdicts *verdicts
	// parent is the Gateway of a ListenerSet, if that is ours. service is nil unless a Gateway may have one.
	parent  *Subject
	service *gatewayService
}

// StandsAs returns the object whose Standing its status is made from.
func (s *Subject) StandsAs() string { return cmp.Or(s.parent, s).String() }

func (t *translator) subject(o *Object) *Subject {
	if t.subjects[o] == nil {
		t.subjects[o] = &Subject{Object: o}
	}
	return t.subjects[o]
}

// noteExposed counts an object among the Spec's Resources.
func (t *translator) noteExposed(o *Object, kind string) {
	t.subject(o).Exposed = true
	t.spec.Resources = append(t.spec.Resources, exposure.Resource{Kind: kind, Object: o.String()})
}

func (t *translator) isExposed(o *Object) bool { return t.subjects[o] != nil && t.subjects[o].Exposed }

func (t *translator) listSubjects(objects []*Object) {
	for _, o := range objects {
		if readers[o.Kind].observe == nil || o.Role == Dependency || t.InCluster && HeldByOperator(o) {
			continue
		}
		s := t.subject(o)
		isUnselected := s.IsShared() && s.verdicts == nil
		if !isUnselected && s.Observed() != nil {
			t.result.Subjects = append(t.result.Subjects, s)
		}
	}
}

// IsShared reports whether other controllers have entries in the lists of its status. Desired keeps those.
func (s *Subject) IsShared() bool { return s.Kind.Info().OfGatewayAPI }

// Observed returns our fields as the object has them.
func (s *Subject) Observed() *Status { return readers[s.Kind].observe(s) }

// Desired takes from the object's own status only others' entries, and the age of its conditions.
func (s *Subject) Desired(standing Standing) *Status { return readers[s.Kind].render(s, &standing) }

// Cleared returns the status without what we have written. That is nil unless it is shared.
func (s *Subject) Cleared() *Status {
	if !s.IsShared() {
		return nil
	}
	return readers[s.Kind].render(s, nil)
}

// LoadBalancer writes an empty list rather than none, which also clears what some
// other writer left. An Ingress's entries are a subset of a Service's.
type LoadBalancer struct {
	Ingress []corev1.LoadBalancerIngress `json:"ingress"`
}

func newLoadBalancer(entries ...corev1.LoadBalancerIngress) *LoadBalancer {
	return &LoadBalancer{append([]corev1.LoadBalancerIngress{}, entries...)}
}

// atEach repeats an entry for each address. Each has the hostname, by which a later process knows it for ours.
func atEach(entry corev1.LoadBalancerIngress, addrs []string) *LoadBalancer {
	balancer := newLoadBalancer()
	for _, addr := range addrs {
		entry.IP = addr
		balancer.Ingress = append(balancer.Ingress, entry)
	}
	return balancer
}

// Standing is what an object's status is made from.
type Standing struct {
	exposure.Outcome
	// Name starts a condition's message. Hostname is empty for a plain VIP.
	Name, Hostname string
	// Addrs are those at which the object is served. On a VIP, every replica finds the same.
	Addrs  []netip.Addr
	Joined bool
	// Assigned are the VIPs that it has been given, served or not.
	Assigned []exposure.VIP
}

// Standing finds the addresses at which a node's Plan serves the object.
func (s *Subject) Standing(plan *exposure.Plan, outcome exposure.Outcome, assigned []exposure.VIP) Standing {
	standing := Standing{Outcome: outcome, Name: plan.FQDN, Hostname: plan.FQDN, Addrs: plan.Addrs, Joined: len(plan.Addrs) > 0, Assigned: assigned}
	if len(outcome.VIPs) == 0 {
		return standing
	}
	standing.Name, standing.Hostname, standing.Addrs = outcome.VIPs[0].VIP.String(), "", nil
	for _, vip := range outcome.VIPs {
		if vip.VIP.Service != "" {
			standing.Hostname = vip.FQDN
		}
		// A Service whose backends are away is not advertised, but keeps its address.
		shown := s.Observed().HasEntry(func(_ string, addr netip.Addr) bool { return slices.Contains(vip.Addrs, addr) })
		if vip.State.Granted() && shown {
			standing.Addrs = append(standing.Addrs, vip.Addrs...)
		} else {
			standing.Addrs = append(standing.Addrs, vip.Published...)
		}
	}
	return standing
}

func (s Standing) live() bool { return s.Accepted && len(s.Addrs) > 0 }

// addressesOf returns the first address of each of the families that it has, in their order. With none of them, it returns its first.
func (s Standing) addressesOf(families ...corev1.IPFamily) (addrs []string) {
	for _, family := range families {
		i := slices.IndexFunc(s.Addrs, func(a netip.Addr) bool { return a.Is6() == (family == corev1.IPv6Protocol) })
		if i >= 0 {
			addrs = append(addrs, s.Addrs[i].String())
		}
	}
	if len(addrs) == 0 {
		return []string{s.Addrs[0].String()}
	}
	return addrs
}

func ownCondition(conditions []metav1.Condition, kind string) []metav1.Condition {
	if c := meta.FindStatusCondition(conditions, kind); c != nil {
		return []metav1.Condition{*c}
	}
	return nil
}

// readiness names a kind's condition, and its reasons for when nothing is wrong.
type readiness struct{ kind, ready, pending string }

func (r readiness) conditions(o *Subject, s *Standing) []metav1.Condition {
	c := metav1.Condition{Type: r.kind, Status: metav1.ConditionFalse, ObservedGeneration: o.Value.GetGeneration()}
	switch {
	case s.Fault != nil:
		c.Reason, c.Message = string(s.Fault.Reason), Describe(s.Fault.WithoutLoginURL())
	case !s.Joined:
		c.Reason, c.Message = r.pending, "the node is not logged in; see the pod's status"
	case !s.Accepted:
		c.Reason, c.Message = string(exposure.RuleConflict), "an older object exposes all that this one asks for"
	case len(s.Addrs) == 0:
		c.Reason, c.Message = r.pending, "no replica serves it yet"
	default:
		c.Status, c.Reason, c.Message = metav1.ConditionTrue, r.ready, "on the tailnet"
	}
	c.Message = s.Name + ": " + c.Message
	conditions := o.Observed().Conditions
	meta.SetStatusCondition(&conditions, c)
	return conditions
}

// Describe words a Problem for the object that it is about.
func Describe(p exposure.Problem) string {
	const limit = 1024 // the API server's, for an Event
	text := strings.TrimPrefix(p.Field+": "+p.Message+"; "+p.Cure, ": ")
	return strings.ToValidUTF8(text[:min(len(text), limit)], "")
}
