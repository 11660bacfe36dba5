apiVersion: v1
kind: Service
metadata:
  name: cache
spec:
  type: LoadBalancer
  loadBalancerClass: tailscale
  allocateLoadBalancerNodePorts: false
  selector: {app: backend}
  ports: [{port: 6379, targetPort: 8080}]
