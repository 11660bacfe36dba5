package manifest

import (
	"net/netip"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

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
}

// LoadBalancer writes an empty list rather than none, which also clears what some
// other writer left. An Ingress's entries are a subset of a Service's.
type LoadBalancer struct {
	Ingress []corev1.LoadBalancerIngress `json:"ingress"`
}

func newLoadBalancer(entries ...corev1.LoadBalancerIngress) *LoadBalancer {
	return &LoadBalancer{append([]corev1.LoadBalancerIngress{}, entries...)}
}

// Standing is what an object's status is made from.
type Standing struct {
	exposure.Outcome
	// Name starts a condition's message. Hostname is empty for a plain VIP.
	Name, Hostname string
	// Addrs are those at which the object is served. On a VIP, every replica finds the same.
	Addrs  []netip.Addr
	Joined bool
}

func (s Standing) live() bool { return s.Accepted && len(s.Addrs) > 0 }

// addressLike returns the address of clusterIP's family; IPv4 if there is none.
func (s Standing) addressLike(clusterIP string) string {
	like, _ := netip.ParseAddr(clusterIP)
	return s.Addrs[max(0, slices.IndexFunc(s.Addrs, func(a netip.Addr) bool { return a.Is6() == like.Is6() }))].String()
}

// ObservedStatus returns our fields as the object has them, or nil for a kind that gets none.
func (o *Object) ObservedStatus() *Status {
	if observe := readers[o.Kind].observe; observe != nil {
		return observe(o)
	}
	return nil
}

// DesiredStatus takes nothing from the object's own but the age of its conditions.
func (o *Object) DesiredStatus(standing Standing) *Status { return readers[o.Kind].render(o, standing) }

func ownCondition(conditions []metav1.Condition, kind string) []metav1.Condition {
	if c := meta.FindStatusCondition(conditions, kind); c != nil {
		return []metav1.Condition{*c}
	}
	return nil
}

// readiness names a kind's condition, and its reasons for when nothing is wrong.
type readiness struct{ kind, ready, pending string }

func (r readiness) conditions(o *Object, s Standing) []metav1.Condition {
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
	conditions := o.ObservedStatus().Conditions
	meta.SetStatusCondition(&conditions, c)
	return conditions
}

// Describe words a Problem for the object that it is about.
func Describe(p exposure.Problem) string {
	const limit = 1024 // the API server's, for an Event
	text := strings.TrimPrefix(p.Field+": "+p.Message+"; "+p.Cure, ": ")
	return strings.ToValidUTF8(text[:min(len(text), limit)], "")
}
