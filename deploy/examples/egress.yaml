# Lets the namespace's pods reach the tailnet's machine db at orders:5432.
#
#   kubectl apply -f deploy/examples/egress.yaml
#   helm install egress deploy/chart --set image.repository=$REPOSITORY --set auth.existingSecret=tailscale \
#       --set 'watch={egress}'
apiVersion: v1
kind: Service
metadata:
  name: orders
  annotations:
    tailscale.com/tailnet-fqdn: db.example.ts.net
spec:
  type: ExternalName
  # The appliance replaces this.
  externalName: placeholder
  ports:
    - port: 5432
