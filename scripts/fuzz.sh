#!/usr/bin/env bash
# Usage: fuzz.sh DURATION
# Runs each fuzz target of the module in turn: go test takes only one at a time.
set -euo pipefail
cd "$(dirname "$0")/.."
duration=${1:?usage: fuzz.sh DURATION}
go=${GO:-go}

packages=$("$go" list -f '{{.Dir}}' ./...)
while read -r dir; do
	for target in $(grep -Ehos '^func Fuzz[[:alnum:]_]*' "$dir"/*_test.go | cut -d' ' -f2); do
		echo "$target in .${dir#"$PWD"}"
		"$go" test -run '^$' -fuzz "^$target\$" -fuzztime "$duration" "$dir"
	done
done <<<"$packages"
