# Serves the Service web at https://wiki.example.com, with a certificate from cert-manager.
# The ClusterIssuer must use a DNS-01 solver, since the authority cannot reach the tailnet.
# Point the name at the address in the Ingress's status.
#
#   kubectl apply -f deploy/examples/app.yaml -f deploy/examples/cert-manager.yaml
#   helm install wiki deploy/chart --set image.repository=$REPOSITORY --set auth.existingSecret=tailscale \
#       --set 'watch={ingress/wiki}' --set 'tlsSecrets={wiki-tls}'
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: wiki
  annotations:
    cert-manager.io/cluster-issuer: letsencrypt
    tailscale.com/http-redirect: "true"
spec:
  ingressClassName: tailscale
  tls:
    - hosts: [wiki.example.com]
      secretName: wiki-tls
  rules:
    - host: wiki.example.com
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service: {name: web, port: {number: 80}}
