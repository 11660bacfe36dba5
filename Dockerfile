# Any image with Go on its PATH will do. It may have no shell, so its RUNs are
# in exec form and settings travel in the environment.
ARG BUILDER=golang:1.26
# Only the target compat uses this.
ARG BASE=alpine:3.22

# The compiler runs natively and cross-compiles: no emulator is needed. Podman
# 4.3 leaves BUILDPLATFORM unset; give it --build-arg BUILDPLATFORM=linux/amd64.
FROM --platform=$BUILDPLATFORM ${BUILDER} AS build
# WORKDIR stands in for mkdir: this becomes the empty state directory.
WORKDIR /state
WORKDIR /src
COPY go.mod go.sum ./
RUN ["go", "mod", "download"]
COPY . .
ARG TARGETARCH
ARG VERSION=""
ENV CGO_ENABLED=0 GOOS=linux GOARCH=${TARGETARCH}
ENV GOFLAGS="-trimpath '-ldflags=-s -w ${VERSION:+-X=main.version=}${VERSION}'"
RUN ["go", "build", "-o", "/out/tsappliance", "./cmd/tsappliance"]

# Stands in for tailscale/tailscale, so it runs as root and presets no argument,
# TS_ variable, volume or health check. Health checks written for that image use wget or tailscale.
FROM ${BASE} AS compat
LABEL org.opencontainers.image.title="tsappliance" \
      org.opencontainers.image.licenses="BSD-3-Clause"
USER 0:0
# Alpine has had iptables-legacy as a package of its own since 3.19.
RUN set -e; \
    equipped() { command -v iptables && command -v ip6tables && command -v wget; }; \
    if equipped; then \
        exit 0; \
    elif command -v apk; then \
        apk add --no-cache iptables ip6tables; \
        command -v iptables-legacy || apk add --no-cache iptables-legacy; \
        command -v wget || apk add --no-cache wget; \
    elif command -v apt-get; then \
        apt-get update; \
        DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends ca-certificates iptables wget; \
        rm -rf /var/lib/apt/lists/*; \
    fi; \
    equipped || { echo "BASE needs apk or apt-get, or else iptables, ip6tables and wget" >&2; exit 1; }
COPY LICENSE /LICENSE
COPY --from=build /out/tsappliance /usr/local/bin/tsappliance
# By this name the program answers the stock command's status, ip and ping.
RUN ["ln", "-sf", "tsappliance", "/usr/local/bin/tailscale"]
# Like that image, it is a sidecar even with no variable.
ENV TSAPPLIANCE_SIDECAR=true
ENTRYPOINT ["/usr/local/bin/tsappliance"]
CMD []

# The last stage is the default target.
# The CA roots are compiled into the binary, so it needs no other file.
FROM scratch
LABEL org.opencontainers.image.title="tsappliance" \
      org.opencontainers.image.licenses="BSD-3-Clause"
COPY LICENSE /LICENSE
COPY --from=build /out/tsappliance /usr/local/bin/tsappliance
COPY --from=build --chown=65532:65532 /state /var/lib/tsappliance
# TS_STATE_DIR would keep a pod from using its state Secret; this only moves the default.
# A published port arrives on the container's own address, not on its loopback.
ENV PATH=/usr/local/bin \
    XDG_STATE_HOME=/var/lib \
    TSAPPLIANCE_DEV_LISTEN=0.0.0.0:8080
# Numeric, so that Kubernetes can verify runAsNonRoot.
USER 65532:65532
VOLUME /var/lib/tsappliance
HEALTHCHECK --interval=15s --timeout=5s --start-period=30s CMD ["/usr/local/bin/tsappliance", "status"]
ENTRYPOINT ["/usr/local/bin/tsappliance"]
CMD ["--help"]
