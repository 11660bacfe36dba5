# These need the CRD in ../chart/crds. Give each an appliance of its own.

# Every port of one host, with --watch connector/legacy.
apiVersion: tsappliance.io/v1alpha1
kind: Connector
metadata:
  name: legacy
spec:
  hostname: legacy
  dnat: [10.0.0.7]
---
# A subnet router and exit node, with --watch connector/office.
apiVersion: tsappliance.io/v1alpha1
kind: Connector
metadata:
  name: office
spec:
  hostname: office
  subnetRouter:
    advertiseRoutes: [10.0.0.0/24]
  exitNode: true
