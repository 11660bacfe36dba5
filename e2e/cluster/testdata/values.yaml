watch: [ingress/web, service/db]
tlsSecrets: [web-tls]
hostname: shop
image: {tag: test, pullPolicy: Never}
inCluster: {enabled: true}
cleanup: {enabled: true}
# Longer than the test, so that the pod drains until the test lets it go.
drainSeconds: 600
extraEnv:
  - {name: TS_DISABLE_PORTMAPPER, value: "true"}
