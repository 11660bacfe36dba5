#!/usr/bin/env bash
# Puts the golangci-lint that tools/lint names in bin. It takes conda-forge's
# build if it can, since compiling one takes minutes.
set -euo pipefail
cd "$(dirname "$0")/.."
go=${GO:-go}
module=github.com/golangci/golangci-lint/v2
version=$("$go" -C tools/lint list -m -f '{{.Version}}' "$module")

rm -rf bin/golangci-lint bin/lint
if command -v micromamba >/dev/null && micromamba create -q -y -p "$PWD/bin/lint" -c conda-forge "golangci-lint==${version#v}"; then
	cp bin/lint/bin/golangci-lint bin/golangci-lint
else
	"$go" -C tools/lint build -o "$PWD/bin/golangci-lint" "$module/cmd/golangci-lint"
fi
