package manifest

import (
	"cmp"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"
	gatewayv1 "sigs.k8s.io/gateway-api/apis/v1"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/kube"
	"github.com/tsappliance/tsappliance/internal/source/manifest/tenancy"
)

// This file holds what objects ask for against the admin's settings for their namespaces. It judges what an
// object was translated to, and not its fields, so every way to ask for a name or a host comes by here.

// refusal is why an object is not served at all.
type refusal struct {
	exposure.Problem
	// isForbidden is set if a setting says no, and not if the answer is only unknown for now.
	isForbidden bool
}

func (r *refusal) verdict() verdict { return verdict{string(r.Reason), Describe(r.Problem)} }

// forbid returns nil for no error.
func forbid(origin exposure.Origin, err error) *refusal {
	if err == nil {
		return nil
	}
	return &refusal{exposure.ProblemFrom(origin, exposure.NotAllowed, err), true}
}

type namespaceRights struct {
	tenancy.Rights
	isKnown bool
}

// rightsOf allows all to an object with no namespace, which only the cluster's admin can write.
func (t *translator) rightsOf(namespace string) namespaceRights {
	if t.Settings == nil || namespace == "" {
		return namespaceRights{isKnown: true}
	}
	r, isCached := t.rights[namespace]
	if isCached {
		return r
	}
	r.Rights, r.isKnown = t.Settings.For(namespace, func() (map[string]string, bool) {
		o := t.find(kube.Ref{Kind: kube.KindNamespace, Name: namespace})
		if o == nil || !t.sound(o) {
			return nil, false
		}
		return labels.Merge(o.Value.GetLabels(), labels.Set{corev1.LabelMetadataName: namespace}), true
	})
	t.rights[namespace] = r
	return r
}

// unknownRights returns nil if the settings for o's namespace can be told.
func (t *translator) unknownRights(o *Object) *refusal {
	if t.rightsOf(o.Namespace).isKnown {
		return nil
	}
	cure := "add the Namespace to the files"
	if t.InCluster {
		cure = "wait, and check that the pod may list and watch namespaces"
	}
	return &refusal{Problem: exposure.NewProblem(o.origin(""), exposure.NotAllowed,
		"the namespace settings choose by labels, and those of the namespace "+o.Namespace+" are not known", cure)}
}

// host takes "" and NodeHost for any host, which needs no leave at an address of the namespace's own.
func (r namespaceRights) host(host string, atOwnAddress bool) error {
	switch {
	case host != "" && host != exposure.NodeHost:
		return r.Host(host)
	case atOwnAddress:
		return nil
	}
	return r.AnyHost()
}

func (t *translator) hasOwnAddress(o exposure.Object) bool {
	return t.GivesNode(o) || o.Address.Service != nil || o.Address.Exclusive && (len(o.Address.VIPs) > 0 || t.VIPPool.IsValid())
}

// judge returns why the object in hand may not be served, or nil. Its routes and canaries have been judged by themselves.
func (t *translator) judge() *refusal {
	d := t.at
	if t.Settings == nil {
		return nil
	}
	if unknown := t.unknownRights(d.source); unknown != nil {
		return unknown
	}
	rights := t.rightsOf(d.source.Namespace)
	d.Rights = rights.Rights
	own := slices.DeleteFunc(slices.Clone(d.Tags), func(asked exposure.AskedTags) bool { return asked.Joins })
	for _, asked := range own {
		if err := rights.Tags(asked.Tags); err != nil {
			return forbid(asked.Origin, err)
		}
	}
	if isEgress(d.source) && d.StaysHome {
		return forbid(d.Origin, rights.Egress())
	}
	var err error
	d.MostApps, err = rights.MostApps()
	return cmp.Or(forbid(d.Origin, err), t.judgeAddress(rights), t.judgeHosts(rights), t.judgeFunnel(d.source), t.judgeOutside(d.source, d.Routes))
}

func (t *translator) judgeAddress(rights namespaceRights) *refusal {
	d := t.at
	origin := cmp.Or(d.Address.Origin, d.Origin)
	if d.Name.Label != "" {
		if err := rights.Name(d.Name.Label); err != nil {
			return forbid(d.Name.Origin, err)
		}
	}
	if service := d.Address.Service; service != nil && service.Name != "" {
		return forbid(origin, rights.Name(service.Name.Label()))
	}
	for _, vip := range d.Address.VIPs {
		if err := rights.VIP(vip); err != nil {
			return forbid(origin, err)
		}
	}
	return nil
}

func (t *translator) judgeHosts(rights namespaceRights) (first *refusal) {
	d := t.at
	atOwnAddress := t.hasOwnAddress(d.Object)
	if !atOwnAddress && rights.AnyHost() != nil {
		d.keepToNamedHosts()
	}
	judged := map[string]bool{}
	check := func(origin exposure.Origin, host string) {
		if first == nil && !judged[host] && origin.Object == d.Origin.Object {
			judged[host] = true
			first = forbid(origin, rights.host(host, atOwnAddress))
		}
	}
	for _, cert := range d.part.Certificates {
		if cert.Host != exposure.NodeHost || cert.Pair != (exposure.KeyPair{}) { // the tailnet's own is no tenant's
			check(cert.Origin, cert.Host)
		}
	}
	for _, l := range d.part.Listeners {
		hasHosts := l.Kind != exposure.KindTCP && l.Kind != exposure.KindUDP
		if l.VirtualHost != nil && hasHosts {
			check(l.VirtualHost.Origin, l.VirtualHost.Host)
		}
		for i := range l.Rules {
			check(l.Rules[i].Origin, l.Rules[i].Host)
		}
		for _, stream := range l.Streams {
			if hasHosts {
				check(stream.Origin, stream.Host)
			}
		}
	}
	for _, named := range d.part.Hosts {
		check(named.Origin, named.Host)
	}
	for _, g := range slices.Concat(d.Site.Guards, d.part.Guards) {
		check(g.Origin, g.Host)
	}
	return first
}

// keepToNamedHosts takes out each rule with no host that the Ingress has under its own hosts too.
func (d *draft) keepToNamedHosts() {
	isBound := map[exposure.Origin]bool{}
	for _, l := range d.part.Listeners {
		for i := range l.Rules {
			isBound[l.Rules[i].Origin] = isBound[l.Rules[i].Origin] || l.Rules[i].Host != "" && l.VirtualHost == nil
		}
	}
	for i := range d.part.Listeners {
		l := &d.part.Listeners[i]
		l.Rules = slices.DeleteFunc(l.Rules, func(r exposure.Rule) bool { return r.Host == "" && isBound[r.Origin] })
	}
	d.part.Listeners = slices.DeleteFunc(d.part.Listeners, func(l exposure.Listener) bool {
		return l.VirtualHost == nil && len(l.Rules)+len(l.Streams) == 0
	})
}

func (t *translator) judgeFunnel(o *Object) *refusal {
	a := annotations{translator: t, object: o}
	if !slices.Contains(Annotations(o.Kind), annotationFunnel) || plainKey(a.text(annotationFunnel)) != "true" {
		return nil
	}
	return forbid(a.origin(annotationFunnel), t.rightsOf(o.Namespace).Funnel())
}

// judgeJoiner is for what a route and a canary have in common.
func (a annotations) judgeJoiner() *refusal {
	if a.Settings == nil {
		return nil
	}
	if unknown := a.unknownRights(a.object); unknown != nil {
		return unknown
	}
	var tags []string
	if !a.IgnoreTags {
		tags, _ = exposure.ParseTags(a.text(annotationTags)) // joinsUnderTags reports those that cannot be read
	}
	return cmp.Or(forbid(a.origin(annotationTags), a.rightsOf(a.object.Namespace).Tags(tags)), a.judgeOutside(a.object, nil))
}

// judgeRoute goes by the route's namespace, whoever has the Gateway.
func (a *attachment) judgeRoute(listeners []*gatewayListener) *refusal {
	o := a.route.object
	if refused := a.judgeJoiner(); refused != nil {
		return refused
	}
	rights := a.rightsOf(o.Namespace)
	for _, l := range listeners {
		if l.served.Kind == exposure.KindTCP || l.served.Kind == exposure.KindUDP {
			continue
		}
		for _, host := range a.hostsOn(l) {
			if err := a.judgeHost(host); err != nil {
				return forbid(o.origin("spec.hostnames"), err)
			}
		}
	}
	if slices.ContainsFunc(a.rules, func(r exposure.Rule) bool { return len(r.Reach.Funnel) > 0 }) && rights.Funnel() != nil {
		refused := forbid(a.origin(annotationFunnel), rights.Funnel())
		refused.Cure = "annotate the route " + annotationFunnel + `: "false", or ask the appliance's admin to change funnel`
		return refused
	}
	if o.Kind == kube.KindHTTPRoute || o.Kind == kube.KindGRPCRoute {
		return nil
	}
	return a.judgeStreams(o, a.stream.Backends)
}

func (a *attachment) judgeHost(host string) error {
	namespace := a.route.object.Namespace
	return a.rightsOf(namespace).host(host, namespace == a.gateway.object.Namespace && a.hasOwnAddress(a.at.Object))
}

// judgeDefaultNames comes last, since an object that asks for no name may join a younger one that has its host.
func (t *translator) judgeDefaultNames() {
	if t.Settings == nil {
		return
	}
	type hostKey struct{ namespace, host string }
	names := map[hostKey]string{}
	for _, d := range slices.Backward(t.drafts) {
		name := cmp.Or(d.Name.Label, d.Name.Default)
		if name != "" && t.rightsOf(d.source.Namespace).Name(name) == nil {
			for _, named := range d.Site.Hosts {
				names[hostKey{d.source.Namespace, plainHost(named.Host)}] = name
			}
		}
	}
	for _, d := range t.drafts {
		err := t.rightsOf(d.source.Namespace).Name(d.Name.Default)
		if d.Name.Default == "" || err == nil {
			continue
		}
		d.Name.Default = d.Name.Label
		for _, named := range d.Site.Hosts {
			d.Name.Default = cmp.Or(d.Name.Default, names[hostKey{d.source.Namespace, plainHost(named.Host)}])
		}
		// One with a mistake may have asked for another name, and keeps what it holds.
		if d.Name.Default == "" && t.GivesNode(d.Object) && !d.lost && !d.Name.IsUnreadable {
			t.refuse(d, forbid(d.Origin.At("metadata.name"), err))
		}
	}
}

// refuse leaves nothing of a finished object but its Problems, and the paths that it protects in its own namespace.
func (t *translator) refuse(d *draft, why *refusal) {
	t.closeSite(d)
	problems := slices.Concat([]exposure.Problem{why.Problem}, d.Problems)
	if why.Reason == exposure.NotAllowed {
		d.Object = exposure.Object{Origin: d.Origin, Address: exposure.Address{Unusable: true}, StaysHome: d.StaysHome, Forbidden: why.isForbidden}
	}
	d.Site, d.Routes, d.Problems = exposure.Site{}, nil, problems
	if d.source.Kind == kube.KindGateway {
		t.subject(d.source).verdicts.accepted = verdict{string(gatewayv1.GatewayReasonInvalid), Describe(why.Problem)}
	}
}
