// Package manifest turns Kubernetes objects into a Spec, the same way whether
// they come from files or from an API server. It starts no goroutines, and
// [Translate] is pure.
package manifest

import (
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// Kind is a kind of object, in lower case.
type Kind string

// The kinds that are read.
const (
	KindIngress       Kind = "ingress"
	KindService       Kind = "service"
	KindEndpointSlice Kind = "endpointslice"
	KindSecret        Kind = "secret"
	KindConnector     Kind = "connector"
	// KindOperatorConnector is the operator's, read from an API server. It has no namespace.
	KindOperatorConnector Kind = "connector.tailscale.com"
)

// Ref names an object.
type Ref struct {
	Kind            Kind
	Namespace, Name string
}

func (r Ref) String() string {
	if r.Namespace == "" {
		return string(r.Kind) + "/" + r.Name
	}
	return strings.Join([]string{string(r.Kind), r.Namespace, r.Name}, "/")
}

// Role says why an object is among the inputs.
type Role uint8

// The roles, from the weakest claim to be exposed to the strongest.
const (
	// Dependency is an object that is there only because another names it.
	Dependency Role = iota
	// Member is exposed if it is annotated for our proxy group.
	Member
	// Candidate is exposed for that too, or if it is of one of our classes.
	Candidate
	// Named is exposed whatever its class or type.
	Named
)

// Object is one input of Translate.
type Object struct {
	Ref
	File string
	Role Role
	// Value is an Ingress, Service, EndpointSlice, Secret or Connector.
	Value metav1.Object
	// Invalid says why Value may be incomplete. Such an object is never served.
	Invalid []exposure.Problem
	// lastGood is the pair that a Secret held when it last had a usable one.
	lastGood exposure.KeyPair
	// unread is set for a kind that is not read. Value is then empty.
	unread *exposure.Problem
	// misspelt is set if the file has another kind than Kind, and mentionsUs if its text names Tailscale.
	misspelt, mentionsUs bool
}

func (o *Object) origin(field string) exposure.Origin {
	return exposure.Origin{File: o.File, Object: o.String(), Field: field}
}

// Connector is the resource of both tailscale.com and tsappliance.io.
type Connector struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata"`
	Spec              ConnectorSpec   `json:"spec"`
	Status            ConnectorStatus `json:"status,omitzero"`
}

// ConnectorStatus is what is really served.
type ConnectorStatus struct {
	DNAT         string             `json:"dnat,omitempty"`
	SubnetRoutes string             `json:"subnetRoutes,omitempty"`
	IsExitNode   bool               `json:"isExitNode"`
	Hostname     string             `json:"hostname,omitempty"`
	TailnetIPs   []string           `json:"tailnetIPs,omitempty"`
	Conditions   []metav1.Condition `json:"conditions,omitempty"`
}

// ConnectorSpec has the operator's fields, and DNAT.
type ConnectorSpec struct {
	Hostname       string        `json:"hostname,omitempty"`
	HostnamePrefix string        `json:"hostnamePrefix,omitempty"`
	Tags           []string      `json:"tags,omitempty"`
	SubnetRouter   *SubnetRouter `json:"subnetRouter,omitempty"`
	ExitNode       bool          `json:"exitNode,omitempty"`
	DNAT           []string      `json:"dnat,omitempty"`

	AppConnector *AppConnector `json:"appConnector,omitempty"`
	ProxyClass   string        `json:"proxyClass,omitempty"`
	Replicas     int32         `json:"replicas,omitempty"`
	Tailnet      string        `json:"tailnet,omitempty"`
}

// SubnetRouter is the role of routing subnets.
type SubnetRouter struct {
	AdvertiseRoutes []string `json:"advertiseRoutes"`
}

// AppConnector is a role that is read only to be refused by name.
type AppConnector struct {
	Routes []string `json:"routes,omitempty"`
}
