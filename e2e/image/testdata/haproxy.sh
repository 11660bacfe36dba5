# Imports the image $1, with this machine's HAProxy, $2. Like the official
# image it is not root, reads the same file, and is stopped by SIGUSR1.
set -euo pipefail
mkdir -p "$HOME"/haproxy/{run,usr/local/etc/haproxy}
cd "$HOME/haproxy"

cp "$2" haproxy
mapfile -t libraries < <(ldd haproxy | grep -oP '/\S+(?= \(0x)')
cp --parents --dereference "${libraries[@]}" .

tar -c . | podman import --quiet --change 'USER 99' --change 'STOPSIGNAL SIGUSR1' \
	--change 'CMD ["/haproxy", "-W", "-db", "-f", "/usr/local/etc/haproxy/haproxy.cfg"]' - "$1"
