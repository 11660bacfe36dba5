apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: connectors.tsappliance.io
  labels:
    app.kubernetes.io/name: tsappliance
spec:
  group: tsappliance.io
  scope: Namespaced
  names:
    kind: Connector
    listKind: ConnectorList
    plural: connectors
    singular: connector
    shortNames: [tscn]
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources:
        status: {}
      additionalPrinterColumns:
        - {name: DNAT, type: string, jsonPath: .status.dnat}
        - {name: SubnetRoutes, type: string, jsonPath: .status.subnetRoutes}
        - {name: IsExitNode, type: boolean, jsonPath: .status.isExitNode}
        - {name: Hostname, type: string, jsonPath: .status.hostname}
        - {name: TailnetIPs, type: string, jsonPath: .status.tailnetIPs}
        - {name: Status, type: string, jsonPath: '.status.conditions[?(@.type=="ConnectorReady")].reason'}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: A Connector makes the appliance that watches it a subnet router, an exit node, or the stand-in for one host.
          type: object
          required: [spec]
          properties:
            apiVersion: {type: string}
            kind: {type: string}
            metadata: {type: object}
            spec:
              type: object
              x-kubernetes-validations:
                - rule: has(self.subnetRouter) || (has(self.exitNode) && self.exitNode) || has(self.dnat)
                  message: "a Connector needs a role: set subnetRouter, exitNode or dnat"
                - rule: "!has(self.dnat) || !(has(self.subnetRouter) || (has(self.exitNode) && self.exitNode))"
                  message: dnat excludes subnetRouter and exitNode
              properties:
                hostname:
                  description: The node's name on the tailnet. The default is NAME-connector.
                  type: string
                  maxLength: 63
                  pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                tags:
                  description: The ACL tags to request at login, such as tag:k8s.
                  type: array
                  maxItems: 64
                  items:
                    type: string
                    maxLength: 255
                    x-kubernetes-validations:
                      - rule: self.matches('^tag:[a-zA-Z][-a-zA-Z0-9]*$')
                        message: a tag is "tag:", a letter, and then letters, digits or dashes
                subnetRouter:
                  description: Routes to offer. The tailnet must approve them.
                  type: object
                  required: [advertiseRoutes]
                  properties:
                    advertiseRoutes:
                      description: IPv4, IPv6 or 4via6 prefixes, such as 10.0.0.0/24.
                      type: array
                      minItems: 1
                      maxItems: 1024
                      items:
                        type: string
                        maxLength: 49
                        x-kubernetes-validations:
                          - rule: isCIDR(self)
                            message: a route must be a CIDR, such as 10.0.0.0/24
                          - rule: "!isCIDR(self) || cidr(self) == cidr(self).masked()"
                            message: a route must have no host bits set
                          - rule: "!self.endsWith('/0')"
                            message: "a default route is not a subnet: set exitNode"
                exitNode:
                  description: Whether to offer to be an exit node. The tailnet must approve it.
                  type: boolean
                dnat:
                  description: The one address or DNS name that gets every TCP and UDP port of the node.
                  type: array
                  minItems: 1
                  maxItems: 1
                  items:
                    type: string
                    maxLength: 254
                    x-kubernetes-validations:
                      # A name's last label is not a number, or 10.0.0.256 would pass.
                      - rule: >-
                          isIP(self) ||
                          (self.matches('^[a-zA-Z0-9_]([-a-zA-Z0-9_]*[a-zA-Z0-9])?([.][a-zA-Z0-9_]([-a-zA-Z0-9_]*[a-zA-Z0-9])?)*[.]?$') &&
                          !self.matches('(^|[.])[0-9]+[.]?$'))
                        message: dnat must be an IP address or a DNS name, with no port or prefix length
            status:
              description: What the appliance has accepted. It does not say that the pod is alive.
              type: object
              properties:
                dnat:
                  description: The host that gets every port.
                  type: string
                subnetRoutes:
                  description: The advertised routes, separated by commas.
                  type: string
                isExitNode:
                  description: Whether the node offers to be an exit node.
                  type: boolean
                hostname:
                  description: The node's MagicDNS name.
                  type: string
                tailnetIPs:
                  description: The node's tailnet addresses.
                  type: array
                  items: {type: string}
                conditions:
                  description: ConnectorReady says whether the spec is served, and if not, why.
                  type: array
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [type]
                  items:
                    type: object
                    required: [type, status, reason, message, lastTransitionTime]
                    properties:
                      type: {type: string, maxLength: 316}
                      status: {type: string, enum: ["True", "False", Unknown]}
                      reason: {type: string, minLength: 1, maxLength: 1024}
                      message: {type: string, maxLength: 32768}
                      observedGeneration: {type: integer, format: int64, minimum: 0}
                      lastTransitionTime: {type: string, format: date-time}
