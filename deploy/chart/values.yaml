# What to serve, in the release's namespace. KIND/NAME is one object, and KIND
# alone is every one of our class. The kinds are ingress, service and connector;
# connector.tailscale.com/NAME is one of the Tailscale operator's Connectors.
watch: []
# The ingressClassName and loadBalancerClass values that count as ours, in place
# of the program's defaults.
classes: []
# The TLS and CA Secrets that the watched objects name. No others can be read.
tlsSecrets: []

# The node's name and ACL tags. They win over those that the objects ask for.
hostname: ""
tags: []
# The control server, if it is not Tailscale's.
controlURL: ""

# Credentials are read only to log in. With none, the log shows a login URL.
auth:
  # A Secret with the key authkey (type authKey), or with client_id and
  # client_secret (type oauth).
  existingSecret: ""
  type: authKey
  # Or one kind of credential inline, which Helm then keeps in the release.
  authKey: ""
  clientID: ""
  clientSecret: ""

# Keep the identity in memory: a Deployment, and a new node for each pod.
ephemeral: false
# The Secret that holds the identity. The default is the pod's name.
stateSecret: ""

inCluster:
  # Open the pod's ports 80 and 443, behind a ClusterIP Service, for Ingresses
  # with tailscale.com/experimental-forward-cluster-traffic-via-ingress.
  enabled: false

cleanup:
  # On uninstall, remove the device, the objects' status and the state Secret.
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

# How long open flows may go on after SIGTERM. The pod gets 5 seconds more.
drainSeconds: 25

resources:
  requests:
    cpu: 50m
    memory: 64Mi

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
affinity: {}
tolerations: []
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
