# An app on the tailnet, at https://app.YOUR-TAILNET.ts.net. From this directory:
#
#   TS_AUTHKEY=tskey-auth-... docker compose up --build
#
# Without a key, the log shows a login URL. docs/sidecar.md has the variables.
services:
  tailscale:
    # These stand where "image: tailscale/tailscale" would.
    image: localhost/tsappliance:compat
    build:
      context: ../../..
      target: compat
    hostname: app
    environment:
      TS_AUTHKEY: ${TS_AUTHKEY:-}
      TS_STATE_DIR: /var/lib/tailscale
      TS_SERVE_CONFIG: /config/serve.json
    volumes:
      - state:/var/lib/tailscale
      # A mount of the file alone would miss the edits that replace it.
      - .:/config:ro
    cap_drop: [ALL]
    healthcheck:
      test: [CMD, tsappliance, status]
    restart: unless-stopped

  app:
    image: hashicorp/http-echo:1.0
    command: [-listen=127.0.0.1:8080, -text=hello]
    network_mode: service:tailscale
    restart: unless-stopped

volumes:
  state:
