#!/usr/bin/env bash
# Installs the missing programs that the tests need, when run as root with
# apt-get at hand. Otherwise it changes nothing and says what will be skipped.
set -euo pipefail

if [[ $(uname -s) != Linux || $EUID != 0 ]]; then
	echo "Not root on Linux: the network namespace and container image tests will be skipped."
	exit 0
fi

missing=()

# need PACKAGE PROGRAM...: PACKAGE is missing unless one of the programs exists.
need() {
	local package=$1 program
	for program in "${@:2}"; do
		command -v "$program" >/dev/null && return
	done
	missing+=("$package")
}

need gcc gcc # for the race detector
[[ -e /usr/include/stdlib.h ]] || missing+=(libc6-dev)
need curl curl
need iproute2 ip
need iptables iptables
need iputils-ping ping
need nftables nft
need util-linux nsenter
need podman podman
need runc runc
need containerd containerd
need conntrack conntrack
need procps pgrep # and kill, which the systemd unit names
need strace strace
need systemd systemd-analyze
need prometheus prometheus
need knot knotd /usr/sbin/knotd
need haproxy haproxy /usr/sbin/haproxy
need openssh-client ssh-keyscan
need chromium chromium
need chromium-driver chromedriver
[[ -d /usr/share/fonts/truetype ]] || missing+=(fonts-dejavu-core)
need postgresql /usr/lib/postgresql/*/bin/initdb
need containernetworking-plugins /usr/lib/cni/bridge /usr/libexec/cni/bridge /opt/cni/bin/bridge
if [[ ${1:-} == bench ]]; then
	need iperf3 iperf3
	need wrk wrk
	need nghttp2-client h2load
	need nginx-light nginx
fi

if ((${#missing[@]} == 0)); then
	exit 0
fi
if ! command -v apt-get >/dev/null; then
	echo "Missing, and no apt-get to install them: ${missing[*]}. The tests that need them will be skipped."
	exit 0
fi

echo "Installing ${missing[*]}"
export DEBIAN_FRONTEND=noninteractive
# One unreachable source fails the update; the install says whether it mattered.
apt-get -qq update || true
apt-get -qq -o DPkg::Lock::Timeout=300 install -y --no-install-recommends "${missing[@]}"
