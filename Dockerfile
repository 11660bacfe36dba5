# Any image with Go on its PATH will do. It may have no shell, so every RUN is
# in exec form and settings travel in the environment.
ARG BUILDER=golang:1.26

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
ENV GOFLAGS="'-ldflags=-s -w ${VERSION:+-X=main.version=}${VERSION}'"
RUN ["go", "build", "-o", "/out/tsappliance", "./cmd/tsappliance"]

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
