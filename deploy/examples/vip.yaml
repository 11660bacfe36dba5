# Forwards 10.99.0.53:53 to these pods, through whichever replica has the route.
# The tailnet must approve the route 10.99.0.53/32 for every replica.
#
#   helm install dns deploy/chart --set image.repository=$REPOSITORY --set auth.existingSecret=tailscale \
#       --set 'watch={service/dns}' --set annotatedVIPs=true --set replicas=2
apiVersion: v1
kind: Service
metadata:
  name: dns
  annotations:
    tailscale.com/expose-via-vip: 10.99.0.53
spec:
  type: LoadBalancer
  loadBalancerClass: tailscale
  # Otherwise the ports are also opened on every node of the cluster.
  allocateLoadBalancerNodePorts: false
  selector: {app: dns}
  ports:
    - {name: udp, port: 53, protocol: UDP}
    - {name: tcp, port: 53, protocol: TCP}
