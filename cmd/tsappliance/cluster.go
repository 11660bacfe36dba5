package main

import (
	"cmp"
	"errors"
	"os"
	"slices"
	"strings"

	"github.com/go-logr/zapr"
	"go.uber.org/zap"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/klog/v2"

	"github.com/tsappliance/tsappliance/internal/kube"
	"github.com/tsappliance/tsappliance/internal/kube/group"
	"github.com/tsappliance/tsappliance/internal/kube/secrets"
	"github.com/tsappliance/tsappliance/internal/kube/spread"
	"github.com/tsappliance/tsappliance/internal/placement"
	"github.com/tsappliance/tsappliance/internal/source/manifest"
	"github.com/tsappliance/tsappliance/internal/tailnet/node"
	"github.com/tsappliance/tsappliance/internal/tailnet/nodeset"
	"github.com/tsappliance/tsappliance/kubewatch"
)

const (
	defaultStateSecret = "tsappliance"
	resolvConf         = "/etc/resolv.conf"
)

// clusterFlags are shared by run and cleanup.
type clusterFlags struct {
	Watch             []string `placeholder:"KIND[/NAME]" help:"Expose this ingress, service, gateway or connector, or all of the kind that are of our class. The kind egress carries the Services that name a target on the tailnet. Repeatable."`
	EgressSelector    string   `placeholder:"LABEL=VALUE,..." help:"With --watch egress, the labels of this appliance's pods."`
	Namespace         []string `short:"n" placeholder:"NAME" help:"A namespace to watch ($$POD_NAMESPACE; default: the pod's). Repeatable; the first keeps the state."`
	AllNamespaces     bool     `short:"A" help:"Look for the kinds of --watch, and a proxy group's objects, in every namespace."`
	NamespaceSelector string   `placeholder:"SELECTOR" help:"The same, in the namespaces that have these labels, as in tailnet=true."`
	AnyTLSSecret      bool     `name:"any-tls-secret" help:"Read the Secrets that objects name with get alone, and again every 10 s, instead of watching them."`
	Lease             string   `placeholder:"NAME" help:"Be one of the replicas that share this Lease (default: the proxy group's name). With --node-per-object they share the apps."`
	ReplicaAddr       string   `placeholder:"[HOST]:PORT" default:":9003" help:"Where pods that share apps call each other (default ${default})."`
	Kubeconfig        string   `placeholder:"FILE" help:"Reach the API server with this, instead of the pod's own credentials or KUBECONFIG."`
	StateSecret       string   `placeholder:"NAME" help:"The Secret that keeps the identity, in a cluster ($$TS_KUBE_SECRET; default tsappliance)."`
	Instance          string   `placeholder:"NAME" env:"TSAPPLIANCE_INSTANCE" help:"The label app.kubernetes.io/instance of the Secrets, Lease and Events that are created."`
}

// cluster is what the flags ask of an API server. Any part may be nil.
type cluster struct {
	client  *kube.Client
	watcher *kubewatch.Watcher
	secret  *secrets.State
	group   *group.Group
	spread  *spread.Store
}

func (f clusterFlags) isWide() bool {
	return f.AllNamespaces || strings.TrimSpace(f.NamespaceSelector) != ""
}

func (f clusterFlags) watchesEgress() bool {
	return slices.ContainsFunc(f.Watch, func(text string) bool { return strings.EqualFold(strings.TrimSpace(text), kubewatch.EgressKind) })
}

// connect contacts nothing. It also settles where the node keeps its state.
func (s *settings) connect(cfg *node.Config, opts manifest.Options, log *zap.Logger) (c cluster, err error) {
	f := &s.Cluster
	var selectors []kubewatch.Selector
	spreads := s.spreadsApps() // before the Lease gets its default
	if s.watchesGroup() {
		selectors, f.Lease = kubewatch.Members(), cmp.Or(f.Lease, opts.ProxyGroup)
	}
	if f.Lease != "" && validation.IsDNS1123Label(f.Lease) != nil {
		return c, usagef("--lease: %q is not a name; use up to 63 lower-case letters, digits and hyphens", f.Lease)
	}
	for _, text := range f.Watch {
		selector, err := kubewatch.ParseSelector(text)
		if err != nil {
			return c, usagef("--watch: %w", err)
		}
		selectors = append(selectors, selector)
	}
	if err := f.addTo(&opts); err != nil {
		return c, err
	}
	if s.Expose.IsSet() || s.hasLocalObjects() {
		opts.PoolSuffix = " in the cluster"
	}
	secret, err := s.stateSecret(spreads)
	if err == nil && secret == "" && cfg.StateDir == "" && !cfg.Ephemeral {
		cfg.StateDir, err = defaultStateDir()
	}
	if err != nil || secret == "" && f.Lease == "" && len(selectors) == 0 {
		return c, err
	}
	client, err := f.client()
	if err != nil {
		return c, err
	}
	c.client = client
	// What client-go has to say is either a Problem already or of use only for debugging.
	klog.SetLogger(zapr.NewLogger(onlyWhileDebugging(log.Named("client-go"))))
	if len(selectors) > 0 {
		c.watcher = kubewatch.NewWatcher(client, selectors, opts, log)
	}
	if secret != "" {
		c.secret = secrets.NewState(client, secret, log)
		cfg.OpenStore = c.secret.Open
	}
	if spreads {
		c.spread, c.secret.Lease = spread.New(client, f.Lease, log), f.Lease
	}
	if f.Lease != "" && (!spreads || opts.ProxyGroup != "") {
		c.group, err = group.New(client, f.Lease, log)
	}
	return c, err
}

// addTo says how far objects are looked for, and which egress Services are ours.
func (f *clusterFlags) addTo(opts *manifest.Options) error {
	opts.AllNamespaces, opts.NamespaceSelector, opts.AnySecret = f.isWide(), strings.TrimSpace(f.NamespaceSelector), f.AnyTLSSecret
	if _, err := labels.Parse(opts.NamespaceSelector); err != nil {
		return usagef("--namespace-selector: %w; write one such as tailnet=true", err)
	}
	pods, err := labels.ConvertSelectorToLabelsMap(f.EgressSelector)
	if err != nil {
		return usagef("--egress-selector: %w; write one such as app=egress", err)
	}
	if len(pods) > 0 {
		opts.Egress = manifest.EgressOptions{Pods: pods, Group: f.Lease}
	}
	opts.ClusterDomain = clusterDomain()
	return nil
}

// clusterDomain is taken from the search list that the kubelet gives a pod.
func clusterDomain() string {
	text, _ := os.ReadFile(resolvConf) // outside a pod there may be none
	for word := range strings.FieldsSeq(string(text)) {
		if domain, ok := strings.CutPrefix(word, "svc."); ok {
			return strings.TrimSuffix(domain, ".")
		}
	}
	return "cluster.local"
}

// stateSecret returns "" if the state is kept elsewhere.
func (s *settings) stateSecret(spreads bool) (name string, err error) {
	f := s.Cluster
	fromEnv, isSet := os.LookupEnv("TS_KUBE_SECRET")
	inCluster := os.Getenv("KUBERNETES_SERVICE_HOST") != "" || f.Kubeconfig != "" || len(f.Watch) > 0 || f.Lease != ""
	switch {
	case s.Node.StateDir != "" || s.Node.Ephemeral:
		return "", nil
	case f.StateSecret != "" || inCluster && isSet:
		name = cmp.Or(f.StateSecret, fromEnv)
	case f.Lease != "" && !spreads && (s.Files.Select.ProxyGroup != "" || !s.PerObject.NodePerObject): // replicas run with the same flags, and must not share a node
		name = os.Getenv("POD_NAME")
		if name == "" {
			return "", usagef("--state-secret: each replica needs its own; name one, set POD_NAME, or use --ephemeral")
		}
	case inCluster:
		name = defaultStateSecret
	}
	if spreads && name == "" {
		return "", usagef("TS_KUBE_SECRET is empty, and pods that share apps keep them in Secrets; unset it, or give --state-secret")
	}
	return name, checkSecretName(name)
}

func checkSecretName(name string) error {
	if name != "" && validation.IsDNS1123Subdomain(name) != nil {
		return usagef("--state-secret: %q is not the name of a Secret; use lower-case letters, digits, hyphens and dots", name)
	}
	return nil
}

// restConfig returns how to reach the API server, and the namespace that goes with that.
func (f *clusterFlags) restConfig() (config *rest.Config, namespace string, err error) {
	rules := clientcmd.NewDefaultClientConfigLoadingRules()
	rules.ExplicitPath, rules.MigrationRules = f.Kubeconfig, nil
	loader := clientcmd.NewNonInteractiveDeferredLoadingClientConfig(rules, new(clientcmd.ConfigOverrides))
	config, err = loader.ClientConfig()
	if clientcmd.IsEmptyConfig(err) {
		return nil, "", errors.New("there is no service account token and no kubeconfig")
	} else if err != nil {
		return nil, "", err
	}
	namespace, _, _ = loader.Namespace() // ClientConfig has read the same files
	return config, namespace, nil
}

func (f *clusterFlags) client() (*kube.Client, error) {
	if validation.IsValidLabelValue(f.Instance) != nil {
		return nil, usagef("--instance: %q is not a label's value; use up to 63 letters, digits, hyphens and dots", f.Instance)
	}
	config, namespace, err := f.restConfig()
	if err != nil {
		return nil, usagef("--kubeconfig: %w; give one, or mount the pod's token; without --watch, --state-dir needs neither", err)
	}
	namespaces := f.Namespace
	if len(namespaces) == 0 {
		namespaces = []string{cmp.Or(os.Getenv("POD_NAMESPACE"), namespace)}
	}
	for i, name := range namespaces {
		namespaces[i] = strings.TrimSpace(name)
		if validation.IsDNS1123Label(namespaces[i]) != nil {
			return nil, usagef("--namespace: %q is not the name of a namespace; give one, in lower case", name)
		}
	}
	client, err := kube.NewClient(config, namespaces, kube.Pod{Name: os.Getenv("POD_NAME"), UID: os.Getenv("POD_UID")})
	if err != nil {
		return nil, usagef("--kubeconfig: %w; correct the file", err)
	}
	client.Instance = f.Instance
	return client, nil
}

// storesBeside keeps each object's node in a Secret that is named after the process's own.
func storesBeside(own *secrets.State) func(id string, in placement.Term) nodeset.Store {
	return func(id string, in placement.Term) nodeset.Store {
		state := own.Beside(nodeset.Name(id))
		state.Term = in
		return state
	}
}
