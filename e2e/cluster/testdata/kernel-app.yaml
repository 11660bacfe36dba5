apiVersion: v1
kind: Pod
metadata:
  name: backend
  labels: {app: backend}
spec:
  containers:
    - name: backend
      image: localhost/pod:test
      args: [hello]
---
apiVersion: v1
kind: Service
metadata:
  name: db
spec:
  type: LoadBalancer
  loadBalancerClass: tailscale
  allocateLoadBalancerNodePorts: false
  selector: {app: backend}
  ports:
    - {name: tcp, port: 5432, targetPort: 8080}
    - {name: udp, port: 5353, targetPort: 8080, protocol: UDP}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: web
  annotations:
    tailscale.com/http-endpoint: enabled
spec:
  ingressClassName: tailscale
  defaultBackend:
    service: {name: db, port: {name: tcp}}
