# Five apps on a headscale tailnet, each at https://SERVICE.$DOMAIN.
# docs/start-compose.md walks through it, and docs/compose.md has the labels.
services:
  wiki:
    image: hashicorp/http-echo:1.0
    command: [-text=wiki]
    labels: [tsappliance.https=5678]
  notes:
    image: hashicorp/http-echo:1.0
    command: [-text=notes]
    labels: [tsappliance.https=5678]
  photos:
    image: hashicorp/http-echo:1.0
    command: [-text=photos]
    labels: [tsappliance.https=5678]
  music:
    image: hashicorp/http-echo:1.0
    command: [-text=music]
    labels: [tsappliance.https=5678]
  # Its first visitor sets it up, and becomes its admin.
  git:
    image: gitea/gitea:1.24
    volumes: [git:/data]
    labels: [tsappliance.https=3000, tsappliance.tcp.22=22]

  tsappliance:
    image: localhost/tsappliance
    build: ../../..
    command:
      - run
      - --docker=/run/engine/docker.sock
      - --control-url=${HEADSCALE_URL:?}
      - --domain=${DOMAIN:?}
      - --acme-directory=${ACME_DIRECTORY:-https://acme-v02.api.letsencrypt.org/directory}
      - --extra-records=/records/records.json
    # Each is passed on if it is set.
    environment:
      - TS_AUTHKEY
      - CF_DNS_API_TOKEN
      - RFC2136_NAMESERVER
      - RFC2136_TSIG_KEY
      - RFC2136_TSIG_SECRET
      - RFC2136_TSIG_ALGORITHM
    volumes:
      - state:/var/lib/tsappliance
      - engine:/run/engine:ro
      # The file is replaced, so its directory is mounted. Keep nothing else there.
      - /var/lib/tailnet-records:/records
    read_only: true
    cap_drop: [ALL]
    security_opt: [no-new-privileges]
    depends_on: [socket-proxy]
    stop_grace_period: 30s
    restart: unless-stopped

  # Docker's socket gives root on the host, even if it is mounted :ro. This lets
  # only reads through, on a socket of its own that no app can reach.
  socket-proxy:
    image: haproxy:3.0-alpine
    user: "0" # the socket's owner
    network_mode: none
    volumes:
      - /var/run/docker.sock:/run/docker.sock
      - ./haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro
      - engine:/run/engine
    read_only: true
    cap_drop: [ALL]
    security_opt: [no-new-privileges]
    restart: unless-stopped

volumes:
  engine:
  git:
  state:
