apiVersion: v2
name: tsappliance
description: Puts Ingresses, Services and Connectors on a tailnet from unprivileged pods, with no operator.
type: application
version: 0.1.0
appVersion: dev
