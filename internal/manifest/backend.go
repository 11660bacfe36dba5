package manifest

import (
	"cmp"
	"errors"
	"fmt"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	networkingv1 "k8s.io/api/networking/v1"
	"k8s.io/utils/ptr"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

const maxPort = 65535

func validPort(port int32) bool { return port >= 1 && port <= maxPort }

func protocolOf(port corev1.ServicePort) corev1.Protocol {
	return cmp.Or(port.Protocol, corev1.ProtocolTCP)
}

// servicePort finds the TCP port of svc that an Ingress names.
func servicePort(svc *corev1.Service, want networkingv1.ServiceBackendPort) (corev1.ServicePort, error) {
	if (want.Name == "") == (want.Number == 0) {
		return corev1.ServicePort{}, errors.New("the port needs a name or a number; give exactly one")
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
		return corev1.ServicePort{}, fmt.Errorf("no TCP port %q is known for Service %q; use a port number, or define the Service with that port",
			cmp.Or(want.Name, strconv.Itoa(int(want.Number))), svc.Name)
	}
	return corev1.ServicePort{}, fmt.Errorf("the Service %q has no TCP port %q; use one of: %s",
		svc.Name, cmp.Or(want.Name, strconv.Itoa(int(want.Number))), strings.Join(have, ", "))
}

// targets returns where one port of a Service leads. It is empty, with no
// error, if the Service has no ready endpoint.
func (t *translator) targets(origin exposure.Origin, ref Ref, svc *corev1.Service, port corev1.ServicePort) (exposure.Backend, error) {
	if !validPort(port.Port) {
		return nil, fmt.Errorf("%d is not a port; use a number from 1 to %d", port.Port, maxPort)
	}
	clusterIP := svc.Spec.ClusterIP
	switch headless := clusterIP == corev1.ClusterIPNone; {
	case isExternal(svc):
		return single(svc.Spec.ExternalName, port.Port)
	case t.InCluster && headless, !t.InCluster && len(t.slices[ref]) > 0:
		return t.endpoints(ref, port)
	case clusterIP != "" && !headless:
		return single(clusterIP, port.Port)
	}
	if other, taken := t.inDNS[ref.Name]; taken && other != ref {
		return nil, fmt.Errorf("the name %q in DNS already stands for %s; give one of the two a clusterIP or an externalName", ref.Name, other)
	}
	t.inDNS[ref.Name] = ref
	// With nothing to translate the port, the name leads to the container itself.
	if validPort(port.TargetPort.IntVal) {
		return single(ref.Name, port.TargetPort.IntVal)
	} else if name := port.TargetPort.StrVal; name != "" {
		t.warn(origin, exposure.BackendGuessed, fmt.Sprintf("only a pod can say which port %q is, so %d is used", name, port.Port),
			"if the container listens on another, write that number as the Service's targetPort")
	}
	return single(ref.Name, port.Port)
}

// noteElsewhere warns if a Service that is not defined is so in another namespace.
func (t *translator) noteElsewhere(origin exposure.Origin, ref Ref) {
	if namespace, ok := t.serviceNamespaces[ref.Name]; ok {
		t.warn(origin, exposure.BackendGuessed,
			fmt.Sprintf("the Service %q is in %s, not in %s, so its name in DNS is used", ref.Name, namespace, ref.Namespace),
			"give both objects the same namespace")
	}
}

func isExternal(svc *corev1.Service) bool {
	return svc.Spec.Type == corev1.ServiceTypeExternalName || svc.Spec.Type == "" && svc.Spec.ExternalName != ""
}

func single(host string, port int32) (exposure.Backend, error) {
	parsed, err := exposure.ParseHost(strings.TrimSpace(host))
	if err != nil {
		return nil, err
	}
	return exposure.Backend{{Host: parsed, Port: uint16(port)}}, nil
}

// endpoints falls back on those that are terminating but still serve, as kube-proxy does.
func (t *translator) endpoints(service Ref, port corev1.ServicePort) (exposure.Backend, error) {
	t.needs[Ref{KindEndpointSlice, service.Namespace, service.Name}] = true
	var ready, serving exposure.Backend
	for _, o := range t.slices[service] {
		slice := o.Value.(*discoveryv1.EndpointSlice)
		number := endpointPort(slice, port)
		if !t.sound(o) || !validPort(number) {
			continue
		}
		for _, endpoint := range slice.Endpoints {
			if len(endpoint.Addresses) == 0 {
				continue
			}
			target, err := single(endpoint.Addresses[0], number) // any others are the same endpoint
			switch c := endpoint.Conditions; {
			case err != nil:
				t.add(exposure.ProblemFrom(o.origin("endpoints"), exposure.InvalidService, err))
			case c.Ready == nil || *c.Ready:
				ready = append(ready, target...)
			case c.Serving != nil && *c.Serving:
				serving = append(serving, target...)
			}
		}
	}
	if len(ready) > 0 {
		return ready, nil
	}
	return serving, nil
}

func endpointPort(slice *discoveryv1.EndpointSlice, want corev1.ServicePort) int32 {
	for _, p := range slice.Ports {
		if ptr.Deref(p.Name, "") == want.Name && ptr.Deref(p.Protocol, corev1.ProtocolTCP) == protocolOf(want) {
			return ptr.Deref(p.Port, 0)
		}
	}
	return 0
}

func (t *translator) reportNoEndpoints(origin exposure.Origin, svc *corev1.Service, port corev1.ServicePort) {
	t.report(origin, exposure.NoEndpoints, fmt.Sprintf("the Service %q has no ready endpoint for port %d", svc.Name, port.Port),
		"check its pods, and that its EndpointSlices name the port as it does")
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
