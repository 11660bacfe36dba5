# Forwards db.TAILNET.ts.net:5432 to these pods, with --watch service/db.
apiVersion: v1
kind: Service
metadata:
  name: db
  annotations:
    tailscale.com/hostname: db
spec:
  type: LoadBalancer
  loadBalancerClass: tailscale
  # Otherwise the port is also opened on every node of the cluster.
  allocateLoadBalancerNodePorts: false
  selector: {app: db}
  ports:
    - port: 5432
