# An ephemeral appliance for service.yaml, without Helm. Each pod is a new node,
# so give it a reusable auth key first:
#
#   kubectl create secret generic tailscale --from-file=authkey
apiVersion: v1
kind: ServiceAccount
metadata:
  name: db-tsappliance
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: db-tsappliance
rules:
  - apiGroups: [""]
    resources: [services]
    resourceNames: [db]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [services/status]
    resourceNames: [db]
    verbs: [patch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: db-tsappliance
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: db-tsappliance}
subjects:
  - {kind: ServiceAccount, name: db-tsappliance}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: db-tsappliance
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: db-tsappliance}
  template:
    metadata:
      labels: {app: db-tsappliance}
    spec:
      serviceAccountName: db-tsappliance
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
          args: [run, --watch=service/db, --ephemeral, --drain-timeout=25s]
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
              value: db-tsappliance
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
