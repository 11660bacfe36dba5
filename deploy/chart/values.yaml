# What to serve, in the release's namespace. KIND/NAME is one object, and KIND
# alone is every one of our class. The kinds are ingress, service, gateway and connector;
# connector.tailscale.com/NAME is one of the Tailscale operator's Connectors.
# The kind egress is every Service that names a target on the tailnet.
watch: []
# Further namespaces in which a KIND alone, or a proxy group, finds objects. Each
# must exist, and gets a Role and a RoleBinding.
namespaces: []
# Find them in every namespace instead, with a ClusterRole. A new namespace then
# needs no upgrade.
allNamespaces: false
# The same, in the namespaces that have these labels, as in tailnet=true. The
# ClusterRole still covers all of them.
namespaceSelector: ""
# What each namespace may ask for; see docs/namespaces.md. Each setting comes from the
# first entry that chooses the namespace and has it. labels adds the right to read
# Namespaces. A change replaces the pod.
#   - namespaces: [shop]
#     funnel: true
#   - namespaces: ["*"]
#     names: ["${namespace}-*"]
#     hosts: ["*.${namespace}.example.com"]
#     vips: []
#     tags: [tag:k8s]
#     funnel: false
#     egress: false
#     outsideBackends: false
#     maxApps: 10
namespaceSettings: []
# The ingressClassName and loadBalancerClass values that count as ours, in place
# of the program's defaults.
classes: []
# The TLS, CA and password Secrets that the watched objects name, in any of the namespaces.
# No others can be read.
tlsSecrets: []
# Let the pod get any Secret of the watched namespaces by name, so that tlsSecrets
# need not list them. It may not list or watch them, and sees a change within 10 s.
anyTLSSecret: false
# The ConfigMaps that Ingresses name in custom-headers and auth-proxy-set-headers.
configMaps: []
# The certificate of the TLS hosts that name no Secret: NAME, or NAMESPACE/NAME.
defaultTLSSecret: ""
# One certificate for all hosts under a domain of your own, by ACME's DNS-01.
domain:
  name: ""
  # A Secret whose keys are the DNS provider's variables, such as CF_DNS_API_TOKEN. It is read at start.
  existingSecret: ""
  # The authority, if it is not Let's Encrypt, and the contact of the account there.
  directory: ""
  email: ""
  # HOST[:PORT] of a resolver with the public's view of the domain, if the cluster's has another.
  resolver: ""
  # Keep A and AAAA records for the hosts, through the same provider.
  records: false
# Send port 80 to HTTPS for every TLS host.
httpRedirect: false

ingressClass:
  # Create an IngressClass. Its name must be one of classes.
  create: false
  name: tsappliance
  # Give it to each new Ingress that names no class.
  default: false

# With gateway in watch.
gatewayClass:
  # Create a GatewayClass, if the cluster has the Gateway API's CRDs.
  create: true
  name: tsappliance
  # Read GatewayClasses and Namespaces, with a ClusterRole. Without it, the Gateways
  # whose class is among classes are served.
  read: true
# Put the labels and annotations of a Gateway's infrastructure on a Service for its address,
# as external-dns needs. The pod may then write Services wherever it reads Gateways.
gatewayServices: false

# The logins, tag:NAME and cap:NAME that may open the page on the tailnet, at port 9004.
pageAllow: []

# Make each object a node of its own, as the Tailscale operator does. The pods may
# then get and write any Secret and Lease of the release's namespace, so give it one
# to itself. Set expected, for their memory. Egress, proxyGroup, vipPool and the flags
# in extraArgs share one more node, which hostname names.
#
# The pods share the nodes, and reach each other on TCP port 9003. An upgrade starts
# a new pod and hands the nodes over, even with one replica. These allow only a single
# pod, which stops before the next starts: ephemeral, egress in watch, and in extraArgs
# --egress, --egress-udp, --egress-dns, --socks5, --http-proxy or --socket.
nodePerObject: false
# The most nodes.
maxNodes: 200
# How long an object must be gone, in running time, before its device or its
# Tailscale Service is removed.
forgetAfter: 24h

kubeAPIProxy:
  # Serve the cluster's API, in place of watch. auth makes each request as its
  # caller on the tailnet, with a ClusterRole that may impersonate anyone. noauth
  # passes on the caller's own credentials.
  mode: ""
  # A TLS Secret to serve in place of the tailnet's certificate, as on headscale.
  tlsSecret: ""

# Each replica is a node. Several need one of the shared addresses below,
# unless they only carry egress. With nodePerObject they need none: they share
# the objects' nodes, and each of those runs in one pod at a time.
replicas: 1
# Serve on these IP addresses, advertised as routes, and not on the node's own.
vips: []
# Give each Gateway that asks for no address the next of these, as in 100.64.200.0/24.
vipPool: ""
# Serve on this Tailscale Service, as in svc:web, instead of vips. It must exist.
service: ""
# Host a Tailscale Service for each object whose tailscale.com/proxy-group is
# this, beside whatever watch names. The Role then covers every Ingress and Service.
proxyGroup: ""
# With proxyGroup: also take each Ingress and Service of our class that has no such
# annotation. This is the way to give each app an address of its own with replicas.
servicePerObject: false
# Says that the watched objects carry tailscale.com/expose-via-vip, or spec.addresses.
annotatedVIPs: false

# Only with several replicas.
podDisruptionBudget:
  enabled: true
  maxUnavailable: 1

# The node's name. It asks for that instead of the objects' own. Several replicas
# are named HOSTNAME-ORDINAL, or by default after their pods. nodePerObject adds no ordinal.
hostname: ""
# The node's ACL tags, instead of the objects' own. With nodePerObject they are those
# of each node whose object asks for none, and an object that asks for any other is
# refused, unless namespaceSettings gives its namespace that tag. They do not limit
# the tags of a proxy group's Services; namespaceSettings does.
tags: []
# An object that asks for tags is served only under exactly those. This serves
# it under whatever tags its node or Tailscale Service has.
ignoreObjectTags: false
# The control server, if it is not Tailscale's.
controlURL: ""

# Credentials to log in with. With none, the log shows a login URL. A proxy group
# also manages its Tailscale Services with an OAuth client.
auth:
  # A Secret with the key authkey (type authKey), or with client_id and
  # client_secret (type oauth).
  existingSecret: ""
  type: authKey
  # Or one kind of credential inline, which Helm then keeps in the release.
  authKey: ""
  clientID: ""
  clientSecret: ""
  # With clientID alone: log in with the pod's own token for this audience, by
  # workload identity federation. No secret is then stored.
  audience: ""

# A way in for peers that would otherwise be relayed.
direct:
  # NodePort or LoadBalancer makes a UDP Service for each replica. hostPort and
  # hostNetwork take a namespace at the PodSecurity level privileged.
  via: ""
  # WireGuard's port, in the pod and on a load balancer or a host.
  port: 41641
  # The first replica's node port; the others count up. With 0, Kubernetes chooses.
  nodePort: 0
  # For the Services.
  loadBalancerClass: ""
  annotations: {}
  # Further addresses that lead to port, as in 203.0.113.7:41641.
  endpoints: []

# Keep the identity in memory, so that each pod is a new node.
ephemeral: false
# The Secret that holds a single replica's identity. The default is the pod's name.
# With nodePerObject all pods share it, and the default is the workload's name and -0.
stateSecret: ""

# userspace, or kernel. That runs the container as root with NET_ADMIN and the
# node's /dev/net/tun, which takes a namespace at the PodSecurity level privileged.
engine: userspace
# For the kernel engine: auto, nftables or iptables. iptables needs the compat
# image, and adds NET_RAW and a writable /run.
firewall: auto
kernel:
  # For pods with an IPv6 address: sets net.ipv6.conf.all.forwarding, which the
  # kubelet must have in its allowedUnsafeSysctls.
  ipv6Forwarding: false
  # For runtimes that let no other container open /dev/net/tun. The engine then
  # turns on IPv6 forwarding itself.
  privileged: false

inCluster:
  # Open the pod's ports 80 and 443, behind a ClusterIP Service, for Ingresses
  # with tailscale.com/experimental-forward-cluster-traffic-via-ingress.
  enabled: false

# With egress in watch.
egress:
  # Also take the Services whose tailscale.com/proxy-group is this.
  proxyGroup: ""
  # Reach targets behind subnet routers.
  acceptRoutes: false
  dns:
    # Answer for the targets' tailnet names, behind a Service for CoreDNS to forward to.
    enabled: false
    clusterIP: ""
  networkPolicy:
    # Whoever reaches the pods has the node's rights on the tailnet.
    enabled: true
    # NetworkPolicy peers. The default is the pods of the watched namespaces.
    from: []

cleanup:
  # On uninstall, remove the devices, the objects' status and the state Secrets,
  # and the Leases, Secrets and Tailscale Services that replicas share.
  enabled: false

podMonitor:
  # Needs the Prometheus operator's CRDs.
  enabled: false
  interval: ""
  labels: {}

# No image is published: build one with `make image` and push it.
image:
  repository: localhost/tsappliance
  tag: dev
  pullPolicy: IfNotPresent
imagePullSecrets: []

# With service, proxyGroup or egress: how long a stopping pod serves on while its
# clients are moved, and how long a new one is ready before the next may go.
# With nodePerObject: how long a stopping pod waits for one that can take its apps.
handoverSeconds: 20
# How long open flows may go on after that, and apps may take to move. The pod gets
# both and 5 seconds more, or 10 with a shared address or apps to hand over.
drainSeconds: 25

# The memory request is 64Mi, 4Mi for each object's node, and 16Ki for each peer
# that each node sees. It is 64Mi if resources has a memory limit. Several replicas
# each count their share of the nodes while one pod is away.
expected:
  # How many objects get nodes, with nodePerObject, in all pods together.
  nodes: 10
  # How many other devices each node sees, online or not.
  peers: 50

resources:
  requests:
    cpu: 50m
    # If empty, it follows expected.
    memory: ""

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  seccompProfile:
    type: RuntimeDefault
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]

# On the StatefulSet or Deployment.
labels: {}
annotations: {}

podLabels: {}
podAnnotations: {}
nodeSelector: {}
# Pods that hand over apps also tolerate node.kubernetes.io/unreachable and not-ready
# for 30 s, in place of Kubernetes' 300 s, unless an entry here covers the key.
tolerations: []
# Several replicas, and pods that hand over apps, prefer different nodes and zones,
# unless podAntiAffinity or topologySpreadConstraints is set.
affinity: {}
topologySpreadConstraints: []
priorityClassName: ""
dnsPolicy: ""
dnsConfig: {}

# Added to `tsappliance run`.
extraArgs: []
# These also go to the cleanup hook, which needs the same proxy and CAs.
extraEnv: []
extraVolumes: []
extraVolumeMounts: []
