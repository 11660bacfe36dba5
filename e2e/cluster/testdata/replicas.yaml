watch: [service/cache]
replicas: 2
vips: [10.99.0.1]
hostname: twin
image: {tag: test, pullPolicy: Never}
cleanup: {enabled: true}
extraEnv:
  - {name: TS_DISABLE_PORTMAPPER, value: "true"}
