# Serves the Service web at https://hooks.TAILNET.ts.net, and opens only /webhook to the internet.
# The tailnet's policy must give the node the attribute "funnel".
#
#   kubectl apply -f deploy/examples/app.yaml -f deploy/examples/funnel.yaml
#   helm install hooks deploy/chart --set image.repository=$REPOSITORY --set auth.existingSecret=tailscale \
#       --set 'watch={ingress/hooks}'
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: hooks
  annotations:
    tailscale.com/funnel: "true"
    tsappliance.io/funnel-paths: /webhook
spec:
  ingressClassName: tailscale
  tls:
    - hosts: [hooks]
  defaultBackend:
    service: {name: web, port: {number: 80}}
