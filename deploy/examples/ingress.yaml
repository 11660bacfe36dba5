# Serves the Service web at https://web.TAILNET.ts.net, with --watch ingress/web.
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: web
spec:
  ingressClassName: tailscale
  tls:
    - hosts: [web]
  defaultBackend:
    service: {name: web, port: {number: 80}}
