#!/usr/bin/env bash
# Usage: release.sh VERSION DIRECTORY OS/ARCH...
# Builds one archive for each platform, and their checksums. It needs GNU tar.
set -euo pipefail
cd "$(dirname "$0")/.."
version=${1:?usage: release.sh VERSION DIRECTORY OS/ARCH...} out=${2:?name a directory}
go=${GO:-go}
if [[ ! $version =~ ^[[:alnum:]][[:alnum:].+_-]*$ ]]; then
	echo "release.sh: '$version' cannot be part of a file name; give one such as VERSION=v1.2.0" >&2
	exit 2
fi
stamp=${SOURCE_DATE_EPOCH:-$(git log -1 --format=%ct 2>/dev/null || echo 0)}
stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
mkdir -p "$out"
export CGO_ENABLED=0

archives=()
for platform in "${@:3}"; do
	export GOOS=${platform%/*} GOARCH=${platform#*/}
	name=tsappliance_${version}_${GOOS}_$GOARCH
	dir=$stage/$name
	mkdir -p "$dir/deploy"
	"$go" build -trimpath -ldflags "-s -w -X main.version=$version" -o "$dir/tsappliance" ./cmd/tsappliance
	cp -r LICENSE README.md docs "$dir"
	cp -r deploy/chart deploy/examples deploy/monitoring "$dir/deploy"
	if [[ $GOOS == linux ]]; then
		cp -r deploy/systemd "$dir/deploy"
	fi
	# The licences of what is linked in ask to travel with it.
	"$go" list -deps -f '{{with .Module}}{{if not .Main}}{{.Path}} {{.Dir}}{{end}}{{end}}' ./cmd/tsappliance | sort -u |
		while read -r module source; do
			mkdir -p "$dir/licenses/$module"
			find "$source" -maxdepth 1 -type f \( -iname 'licen[cs]e*' -o -iname 'notice*' -o -iname 'copying*' \) \
				-exec install -m 644 -t "$dir/licenses/$module" {} +
		done
	tar -C "$stage" --sort=name --owner=0 --group=0 --numeric-owner --mode=u+rw,go=rX --mtime="@$stamp" -cf - "$name" |
		gzip -n >"$out/$name.tar.gz"
	archives+=("$name.tar.gz")
done
cd "$out"
sha256sum "${archives[@]}" | tee "tsappliance_${version}_checksums.txt"
