# Prometheus rules. For the Prometheus operator, put `groups` under a PrometheusRule's `spec`.
# docs/troubleshooting.md explains each reason.
groups:
  - name: tsappliance
    rules:
      - alert: TsapplianceGone
        expr: max_over_time(tsappliance_ready[1h]) * 0 unless on (job) tsappliance_ready
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No appliance of the job answers
          description: "{{ $labels.instance }} was scraped within the hour, and now none of its job is."
      - alert: TsapplianceNotReady
        expr: tsappliance_ready == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: An appliance is not serving
          description: "Run tsappliance status on {{ $labels.instance }}."
      - alert: TsapplianceAppHangs
        expr: tsappliance_app_state{state="hanging"}
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: An app leaves its requests unanswered
          description: "{{ $labels.resource }} takes requests from {{ $labels.instance }}, and answers none."
      - alert: TsapplianceAppBackendDown
        expr: max by (job, instance, resource) (tsappliance_app_state{state=~"backend-down|no-backend"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: An app has no backend that answers
          description: "{{ $labels.instance }} reaches no backend of {{ $labels.resource }}."
      - alert: TsapplianceAppHasNoHolder
        # One pod's view may lag, so it must not be running in any.
        expr: max by (job, resource) (tsappliance_app_state{state="no-holder"}) unless on (job, resource) tsappliance_app_state{state!="no-holder"}
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No pod runs an app
          description: "{{ $labels.resource }} is in no pod of {{ $labels.job }}. Run tsappliance status in one."
      - alert: TsapplianceAppRefused
        expr: max by (job, resource) (tsappliance_app_state{state="refused"})
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: An app is refused
          description: "{{ $labels.resource }} is not served. tsappliance status has the cause."
      - alert: TsapplianceNearMemoryLimit
        expr: process_resident_memory_bytes / on (job, instance) (tsappliance_memory_limit_bytes > 0) > 0.9 or tsappliance_memory_budget_used_bytes / (tsappliance_memory_budget_bytes > 0) > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A pod is near its memory limit
          description: "{{ $labels.instance }} uses {{ $value | humanizePercentage }} of its limit, or of what that leaves for flows."
      - alert: TsapplianceCutOff
        expr: tsappliance_problems{reason=~"ControlUnreachable|RelayUnreachable|APIUnreachable|BackendStale"} > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: An appliance is serving from what it last knew
          description: "{{ $labels.instance }} reports {{ $labels.reason }}. Traffic goes on, but changes are not seen."
      - alert: TsapplianceStateNotSaved
        expr: tsappliance_problems{reason="StateNotSaved"} > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A restart could lose the node
          description: "{{ $labels.instance }} cannot write its state."
      - alert: TsapplianceCertificate
        expr: tsappliance_problems{reason=~"CertificateFailed|CertificateInvalid|CertificateMissing"} > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: A certificate is missing, invalid or not renewed
          description: "{{ $labels.instance }} reports {{ $labels.reason }}."
      - alert: TsapplianceCertificateExpiring
        # The Problem knows each certificate's lifetime, so one that is short-lived and renewed in time raises nothing.
        expr: min by (job, instance) (tsappliance_certificate_expiry_timestamp_seconds > 0) - time() and on (job, instance) tsappliance_problems{reason="CertificateExpiring"} > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A certificate expires soon
          description: "The first certificate of {{ $labels.instance }} expires in {{ $value | humanizeDuration }}. Run tsappliance status there."
      - alert: TsapplianceKeyExpiring
        expr: (tsappliance_node_key_expiry_timestamp_seconds > 0) - time() < 14 * 86400
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A node's key expires soon
          description: "The key of {{ $labels.instance }} expires in {{ $value | humanizeDuration }}. Disable its expiry, or tag the node."
      - alert: TsapplianceProblem
        expr: tsappliance_problems{reason!~"ControlUnreachable|RelayUnreachable|APIUnreachable|BackendStale|StateNotSaved|CertificateFailed|CertificateInvalid|CertificateMissing|CertificateExpiring|KeyExpiring|AnnotationIgnored|SettingIgnored|BackendGuessed|TagsDiffer|MostlyRelayed|VIPNotApproved|RouteNotApproved"} > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Something that is asked for is not served
          description: "{{ $labels.instance }} reports {{ $labels.reason }}."
      - alert: TsapplianceRelayed
        expr: sum by (job, instance) (rate(tsappliance_tunnel_bytes_total{path="relayed"}[15m])) > 10000 and on (job, instance) tsappliance_problems{reason="MostlyRelayed"} > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Most traffic goes through DERP
          description: "Run tsappliance status on {{ $labels.instance }} for the likely cause."
      - alert: TsapplianceVIPNotServed
        expr: sum by (job) (tsappliance_vips) > 0 and sum by (job) (tsappliance_vips{state="serving"}) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No replica serves a VIP
          description: "None of the replicas of {{ $labels.job }} is approved and has a backend."
      - alert: TsapplianceNoLeader
        expr: max by (job) (tsappliance_leader) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: No replica holds the Lease
          description: "Status, Services and certificates of {{ $labels.job }} are not kept up."
      - alert: TsapplianceBackendsFail
        expr: rate(tsappliance_refused_total{reason=~"no_backend|backend_unreachable"}[5m]) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Connections find no backend
          description: "{{ $labels.instance }} refuses connections for {{ $labels.reason }}."
      - alert: TsapplianceAtALimit
        expr: rate(tsappliance_refused_total{reason=~"no_socket|flow_limit|peer_flow_limit|dial_limit|peer_dial_limit|session_limit|peer_session_limit|gave_way"}[5m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A table is full
          description: "{{ $labels.instance }} refuses flows for {{ $labels.reason }}."
      - alert: TsapplianceHTTPErrors
        expr: sum by (job, resource) (rate(tsappliance_http_requests_total{code="5xx"}[5m])) > 0.05 * sum by (job, resource) (rate(tsappliance_http_requests_total[5m]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of requests fail
          description: "{{ $labels.resource }} answers 5xx."
      - alert: TsapplianceFewDescriptors
        expr: process_open_fds > 0.8 * process_max_fds and on (job, instance) tsappliance_build_info
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: File descriptors are running out
          description: "Raise the nofile limit of {{ $labels.instance }}."
