# Two Tailscale Services, each with a VIP of its own, hosted by the group edge.
# With an OAuth client in the Secret tailscale, the group creates them.
#
#   helm install edge deploy/chart --set image.repository=$REPOSITORY --set auth.existingSecret=tailscale \
#       --set auth.type=oauth --set 'tags={tag:k8s}' --set proxyGroup=edge --set replicas=2

# svc:wiki, at https://wiki.TAILNET.ts.net.
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: wiki
  annotations:
    tailscale.com/proxy-group: edge
spec:
  ingressClassName: tailscale
  tls:
    - hosts: [wiki]
  defaultBackend:
    service: {name: wiki, port: {number: 80}}
---
# svc:cache, at cache.TAILNET.ts.net:6379.
apiVersion: v1
kind: Service
metadata:
  name: cache
  annotations:
    tailscale.com/proxy-group: edge
    tailscale.com/hostname: cache
spec:
  type: LoadBalancer
  loadBalancerClass: tailscale
  allocateLoadBalancerNodePorts: false
  selector: {app: cache}
  ports:
    - port: 6379
