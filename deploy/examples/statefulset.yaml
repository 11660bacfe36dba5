# An appliance for ingress.yaml, without Helm. It keeps its address and its
# certificate in a Secret. Give it an auth key first:
#
#   kubectl create secret generic tailscale --from-file=authkey
apiVersion: v1
kind: ServiceAccount
metadata:
  name: web-tsappliance
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: web-tsappliance
rules:
  - apiGroups: [networking.k8s.io]
    resources: [ingresses]
    resourceNames: [web]
    verbs: [list, watch]
  - apiGroups: [networking.k8s.io]
    resources: [ingresses/status]
    resourceNames: [web]
    verbs: [patch]
  - apiGroups: [""]
    resources: [services]
    verbs: [list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create, patch]
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [web-tsappliance-0]
    verbs: [get, list, watch, patch, create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: web-tsappliance
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: web-tsappliance}
subjects:
  - {kind: ServiceAccount, name: web-tsappliance}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: web-tsappliance
spec:
  replicas: 1
  serviceName: web-tsappliance
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: web-tsappliance}
  template:
    metadata:
      labels: {app: web-tsappliance}
    spec:
      serviceAccountName: web-tsappliance
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: tsappliance
          image: localhost/tsappliance:dev # build it with `make image`, and push it
          args: [run, --watch=ingress/web, --state-secret=web-tsappliance-0, --drain-timeout=25s]
          terminationMessagePolicy: FallbackToLogsOnError
          env:
            - name: POD_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: POD_UID
              valueFrom: {fieldRef: {fieldPath: metadata.uid}}
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: TSAPPLIANCE_INSTANCE
              value: web-tsappliance
            - name: TS_AUTHKEY
              value: file:/etc/tsappliance/auth/authkey
          ports:
            - {name: admin, containerPort: 9002}
          livenessProbe:
            httpGet: {path: /livez, port: admin}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 5
            timeoutSeconds: 3
          resources:
            requests: {cpu: 50m, memory: 64Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: auth, mountPath: /etc/tsappliance/auth, readOnly: true}
      volumes:
        - name: tmp
          emptyDir: {medium: Memory, sizeLimit: 16Mi}
        - name: auth
          secret: {secretName: tailscale, optional: true}
