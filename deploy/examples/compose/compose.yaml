# An app on the tailnet, at https://app.YOUR-TAILNET.ts.net. From this directory:
#
#   TS_AUTHKEY=tskey-auth-... docker compose up --build
#
# Without a key, the log shows a login URL. docs/sidecar.md has the variables.
services:
  tailscale:
    # This stands where "image: tailscale/tailscale" would.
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
    image: traefik/whoami
    command: [--port=8080]
    network_mode: service:tailscale
    restart: unless-stopped

volumes:
  state:
