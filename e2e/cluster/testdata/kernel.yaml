watch: [ingress/web, service/db]
hostname: kernel
engine: kernel
image: {tag: test, pullPolicy: Never}
extraEnv:
  - {name: TS_DISABLE_PORTMAPPER, value: "true"}
