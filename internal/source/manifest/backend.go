package manifest

import (
	"cmp"
	"fmt"
	"strconv"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/kube"
)

const maxPort = 65535

func validPort(port int32) bool { return port >= 1 && port <= maxPort }

func protocolOf(port corev1.ServicePort) corev1.Protocol {
	return cmp.Or(port.Protocol, corev1.ProtocolTCP)
}

// servicePort finds the TCP port of svc that an Ingress names.
func servicePort(svc *corev1.Service, want networkingv1.ServiceBackendPort) (corev1.ServicePort, error) {
	if (want.Name == "") == (want.Number == 0) {
		return corev1.ServicePort{}, exposure.Mistakef("the port needs a name or a number").Cure("give exactly one")
	}
	var have []string
	for _, port := range svc.Spec.Ports {
		if protocolOf(port) != corev1.ProtocolTCP {
			continue
		}
		if want.Name != "" && port.Name == want.Name || want.Name == "" && port.Port == want.Number {
			return port, nil
		}
		have = append(have, strings.TrimSpace(fmt.Sprintf("%s %d", port.Name, port.Port)))
	}
	switch {
	case len(svc.Spec.Ports) == 0 && want.Name == "":
		return corev1.ServicePort{Port: want.Number}, nil
	case len(have) == 0:
		return corev1.ServicePort{}, exposure.Mistakef("no TCP port %q is known for Service %q", cmp.Or(want.Name, strconv.Itoa(int(want.Number))), svc.Name).
			Cure("use a port number, or define the Service with that port")
	}
	return corev1.ServicePort{}, exposure.Mistakef("the Service %q has no TCP port %q", svc.Name, cmp.Or(want.Name, strconv.Itoa(int(want.Number)))).
		Cure("use one of: %s", strings.Join(have, ", "))
}

// backendService takes a Service that no file defines for a bare name in DNS, unless its port is given by name.
func (t *translator) backendService(origin exposure.Origin, ref kube.Ref, portName string) (*corev1.Service, error) {
	switch o := t.find(ref); {
	case o == nil && t.InCluster:
		return nil, t.noService(ref, "create it, or correct the name")
	case o == nil:
		t.noteElsewhere(origin, ref)
		if portName != "" {
			return nil, t.noService(ref, "define it, or give the port as a number if the name is one in DNS")
		}
		return &corev1.Service{ObjectMeta: metav1.ObjectMeta{Name: ref.Name}}, nil
	case !t.sound(o):
		return nil, exposure.Mistakef("the Service %q cannot be read", ref.Name).Cure("correct it")
	default:
		return o.Value.(*corev1.Service), nil
	}
}

// pool returns where one port of a Service leads. With toPods, that is past its ClusterIP.
func (t *translator) pool(origin exposure.Origin, ref kube.Ref, svc *corev1.Service, port corev1.ServicePort, toPods bool) (exposure.PoolID, error) {
	if !validPort(port.Port) {
		return "", exposure.Mistakef("%d is not a port", port.Port).Cure("use a number from 1 to %d", maxPort)
	}
	t.noteBackend(namedBackend{origin: origin, service: ref})
	clusterIP := svc.Spec.ClusterIP
	switch headless := clusterIP == corev1.ClusterIPNone; {
	case isExternal(svc):
		return t.fixedPool(svc.Spec.ExternalName, port.Port)
	case t.InCluster && headless, !t.InCluster && len(t.slices[ref]) > 0:
		return t.followEndpoints(ref, port, exposure.Pool{Affinity: affinityOf(svc)}), nil
	case clusterIP != "" && !headless:
		id, err := t.fixedPool(clusterIP, port.Port)
		if err != nil || !t.InCluster || !toPods && protocolOf(port) != corev1.ProtocolTCP {
			return id, err
		}
		// Even where they are not dialled, the pods show whether the ClusterIP leads back to the admin port.
		pods := t.followEndpoints(ref, port, exposure.Pool{ClusterIP: t.spec.Pools[id].Endpoints[0], Affinity: affinityOf(svc)})
		// A Service that is scaled to zero still has a slice. Without any, a mesh may route its address.
		if toPods && len(t.slices[ref]) > 0 {
			id = pods
		}
		return id, nil
	}
	if other, taken := t.inDNS[ref.Name]; taken && other != ref {
		return "", exposure.Mistakef("the name %q in DNS already stands for %s", ref.Name, other).
			Cure("give one of the two a clusterIP or an externalName")
	}
	t.inDNS[ref.Name] = ref
	if t.byRef[ref] == nil {
		return t.guessedPool(ref, port.Port)
	}
	// With nothing to translate the port, the name leads to the container itself.
	if validPort(port.TargetPort.IntVal) {
		return t.fixedPool(ref.Name, port.TargetPort.IntVal)
	} else if name := port.TargetPort.StrVal; name != "" {
		t.warn(origin, exposure.BackendGuessed, fmt.Sprintf("only a pod can say which port %q is, so %d is used", name, port.Port),
			"if the container listens on another, write that number as the Service's targetPort")
	}
	return t.fixedPool(ref.Name, port.Port)
}

func affinityOf(svc *corev1.Service) time.Duration {
	if svc.Spec.SessionAffinity != corev1.ServiceAffinityClientIP {
		return 0
	}
	seconds := corev1.DefaultClientIPServiceAffinitySeconds
	if config := svc.Spec.SessionAffinityConfig; config != nil && config.ClientIP != nil {
		seconds = ptr.Deref(config.ClientIP.TimeoutSeconds, seconds)
	}
	return time.Duration(seconds) * time.Second
}

// noteElsewhere warns if a Service that is not defined is so in another namespace.
func (t *translator) noteElsewhere(origin exposure.Origin, ref kube.Ref) {
	if namespace, ok := t.serviceNamespaces[ref.Name]; ok {
		t.warn(origin, exposure.BackendGuessed,
			fmt.Sprintf("the Service %q is in %s, not in %s, so its name in DNS is used", ref.Name, namespace, ref.Namespace),
			"give both objects the same namespace")
	}
}

func isExternal(svc *corev1.Service) bool {
	return svc.Spec.Type == corev1.ServiceTypeExternalName || svc.Spec.Type == "" && svc.Spec.ExternalName != ""
}

func (t *translator) author() exposure.Author {
	if t.InCluster {
		return exposure.ByAPI
	}
	return exposure.ByFile
}

func (t *translator) fixedPool(host string, port int32) (exposure.PoolID, error) {
	parsed, err := exposure.ParseHost(strings.TrimSpace(host))
	if err != nil {
		return "", err
	}
	endpoint := exposure.Endpoint{Host: parsed, Port: uint16(port)}
	pool := exposure.Pool{Endpoints: []exposure.Endpoint{endpoint}, Author: t.author()}
	return t.spec.Pools.Set(exposure.PoolID(endpoint.String())+t.PoolSuffix, pool), nil
}

func (t *translator) checkEndpoints(origin exposure.Origin, id exposure.PoolID, svc *corev1.Service, port corev1.ServicePort) {
	if len(t.spec.Pools[id].Endpoints) == 0 {
		t.report(origin, exposure.NoEndpoints, fmt.Sprintf("the Service %q has no ready endpoint for port %d", svc.Name, port.Port),
			"check its pods, and that its EndpointSlices name the port as it does")
	}
}

// schemeNamed reads an appProtocol, a port's name or an annotation.
func schemeNamed(name string) (exposure.Scheme, bool) {
	switch strings.TrimPrefix(strings.ToLower(name), "kubernetes.io/") {
	case "http", "ws":
		return exposure.HTTP, true
	case "h2c", "grpc", "http2":
		return exposure.H2C, true
	case "https", "wss", "grpcs":
		return exposure.HTTPS, true
	}
	return "", false
}

// schemeOf follows appProtocol, then the port's name, then the operator's rule for 443.
func schemeOf(port corev1.ServicePort) exposure.Scheme {
	if scheme, ok := schemeNamed(ptr.Deref(port.AppProtocol, "")); ok {
		return scheme
	}
	first, rest, _ := strings.Cut(port.Name, "-")
	scheme, named := schemeNamed(first)
	switch {
	case named && (first != "grpc" || !strings.HasPrefix(rest, "web")):
		return scheme
	case port.Port == httpsPort:
		return exposure.HTTPS
	}
	return exposure.HTTP
}
