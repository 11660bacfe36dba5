# Serves the Service web at https://edge.TAILNET.ts.net. The cluster needs Gateway API's standard CRDs.
#
#   kubectl apply -f deploy/examples/app.yaml -f deploy/examples/gateway.yaml
#   helm install edge deploy/chart --set image.repository=$REPOSITORY --set auth.existingSecret=tailscale \
#       --set 'watch={gateway}' --set hostname=edge
apiVersion: gateway.networking.k8s.io/v1
kind: Gateway
metadata:
  name: edge
spec:
  gatewayClassName: tsappliance
  listeners:
    - name: https
      port: 443
      protocol: HTTPS
      tls:
        options: {tsappliance.io/certificate: tailnet}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: web
spec:
  parentRefs: [{name: edge}]
  rules:
    - backendRefs: [{name: web, port: 80}]
