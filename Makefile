GO        ?= go
ENGINE    ?= $(if $(shell command -v podman),podman,docker)
IMAGE     ?= localhost/tsappliance:$(or $(TARGET),dev)
VERSION   ?= $(shell git describe --tags --always --dirty 2>/dev/null)
FUZZTIME  ?= 20s
SOAK      ?= 10m
DIST      ?= dist
PLATFORMS ?= linux/amd64 linux/arm64
REPORT    ?= $(CURDIR)/docs/conformance.yaml

# The same settings for every build, the release's and the image's included, let them share
# the compiler's cache. Only the race detector needs others.
export CGO_ENABLED = 0
export GOFLAGS := $(shell $(GO) env GOFLAGS) -trimpath

# The steps of a target are in order, and each already uses every core.
.NOTPARALLEL:
.PHONY: build test deps lint unit quick e2e conformance precompile others cross fuzz hosted-test soak bench image release clean help

build: ## Build bin/tsappliance, statically linked
	$(GO) build -ldflags '$(if $(VERSION),-X main.version=$(VERSION))' -o bin/tsappliance ./cmd/tsappliance

test: deps lint unit e2e ## Install what is missing, lint, and run every test

deps: ## Install the programs that the tests need (as root on Debian), or name them
	@scripts/test-deps.sh
	@GO='$(GO)' scripts/kube-assets.sh
	$(GO) mod download

lint: bin/golangci-lint ## Type-check, vet and lint all code, tests included
	$(GO) build ./...
	$(GO) vet ./...
	bin/golangci-lint run ./...

# Tests run one package at a time, since many start whole tailnets. -p would
# also make the compiler serial, so a first pass only compiles them.
UNIT = $$($(GO) list ./... | grep -Ev '/e2e(/|$$)')

unit: ## Run all but the end-to-end tests, under the race detector
	CGO_ENABLED=1 $(GO) list -race -test -export $(UNIT) >/dev/null
	CGO_ENABLED=1 $(GO) test -race -exec 'env CGO_ENABLED=0' -p 1 -timeout 20m $(UNIT)
	$(GO) test -run Allocate ./dataplane ./serve ./internal/source/manifest # allocation counts need the detector off

quick: ## Run the product's own tests, without the race detector
	$(GO) test -p 4 $$($(GO) list ./... | grep -Ev '/(e2e|bench|internal/testing/(lab|box))(/|$$)')

e2e: ## Run the end-to-end tests (most need root)
	$(GO) test -count=1 -p 1 -timeout 30m ./e2e/...

conformance: deps ## Run Gateway API's conformance suite, as root, and write its report to REPORT
	$(GO) test -count=1 -timeout 60m -v -run '^TestConformance$$' ./e2e/cluster -report $(REPORT)

precompile: ## Fill Go's cache with what the later tests build, in the order in which they need it
	$(GO) -C tools/stock list -export tailscale.com/cmd/tailscaled tailscale.com/cmd/tailscale >/dev/null
	for module in headscale headscale29 pebble sso stock; do $(GO) -C tools/$$module list -export tool >/dev/null; done
	$(GO) -C tools/conformance list -export -test . tool >/dev/null
	$(MAKE) others

others: ## Check that it compiles for macOS and for arm64
	GOOS=darwin GOARCH=arm64 $(GO) vet ./...
	GOOS=linux GOARCH=arm64 $(GO) build -o /dev/null ./cmd/tsappliance

cross: deps others ## The same, and build the arm64 image
	$(GO) test -count=1 -timeout 30m -v -run '^TestCrossBuild$$' ./e2e/image -arch arm64

bench: deps ## Compare both engines with stock tailscaled, as root, and write docs/performance.md
	@scripts/test-deps.sh bench
	$(GO) test ./bench -timeout 0 -run '^$$' -bench . -benchtime 1x -docs ../docs $(BENCHFLAGS)
	$(GO) test ./e2e/kube -count=1 -v -run '^TestIdleAfterServing$$' -memory
	$(GO) test ./e2e/kube -count=1 -v -parallel 1 -run '^TestScale' -scale
	$(GO) test ./e2e -count=1 -v -parallel 1 -run 'DoNotDelay' | grep took

hosted-test: build ## Try it against the real tailnet that HOSTED_CLIENT_ID, HOSTED_CLIENT_SECRET and HOSTED_TAG name
	$(GO) build -o bin/hosted ./e2e/hosted
	@bin/hosted bin/tsappliance

soak: deps ## Run each fault for SOAK, as root
	$(GO) test ./e2e/fault ./e2e/kube -count=1 -p 1 -run Fault -timeout 0 -soak=$(SOAK)

fuzz: ## Run every fuzz target for FUZZTIME
	@GO='$(GO)' scripts/fuzz.sh $(FUZZTIME)

# Podman's default format, OCI, has no place for the HEALTHCHECK, and
# podman 4.3 does not set BUILDPLATFORM.
image: ## Build IMAGE with podman or docker; TARGET=compat, BASE, BUILDER and PLATFORM are optional
	BUILDAH_FORMAT=docker $(ENGINE) build -t $(IMAGE) --build-arg VERSION=$(VERSION) \
		--build-arg BUILDPLATFORM=linux/$(subst x86_64,amd64,$(subst aarch64,arm64,$(shell uname -m))) \
		$(if $(TARGET),--target $(TARGET)) $(if $(BASE),--build-arg BASE=$(BASE)) \
		$(if $(BUILDER),--build-arg BUILDER=$(BUILDER)) $(if $(PLATFORM),--platform $(PLATFORM)) .

release: ## Build an archive of VERSION for each of PLATFORMS, and their checksums, in DIST
	GO='$(GO)' scripts/release.sh '$(VERSION)' '$(DIST)' $(PLATFORMS)

clean: ## Remove what was built
	rm -rf bin dist

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / { printf "%-12s %s\n", $$1, $$2 }' Makefile

bin/golangci-lint: tools/lint/go.mod tools/lint/go.sum
	GO='$(GO)' scripts/linter.sh
	@touch $@
