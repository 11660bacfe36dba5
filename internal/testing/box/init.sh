# PID 1 of a box. Arguments: the box's directory, its address, and the
# /proc/mounts lines of the cgroup hierarchies. It prints "ready", then reaps
# orphans until its standard input closes.
set -euo pipefail
dir=$1 addr=$2 hierarchies=$3

mount --make-rprivate /
mount -t proc proc /proc
echo box >/proc/sys/kernel/hostname
# No namespace covers these, and a kubelet would write to them.
for tree in fs kernel vm; do
	mount -o bind,ro "/proc/sys/$tree" "/proc/sys/$tree"
done

ip link set lo up
ip address add "$addr/32" dev lo

# Mounted afresh, these show the box's own links and cgroups.
mount -t sysfs sysfs /sys
mount -t tmpfs tmpfs /sys/fs/cgroup
while read -r _ point type options _; do
	mkdir -p "$point"
	if [[ $type == cgroup2 ]]; then
		mount -t cgroup2 cgroup2 "$point"
	else
		mount -t cgroup -o "$options" cgroup "$point"
	fi
done <<<"$hierarchies"

# Where /etc/resolv.conf is a link into /run, the link's target must be made anew.
resolver=$(readlink -m /etc/resolv.conf)
mount -t tmpfs tmpfs /run
mount -t tmpfs tmpfs /dev/shm
echo "nameserver 127.0.0.1" >"$dir/resolv.conf"
if [[ $resolver == /run/* ]]; then
	install -D -m 644 "$dir/resolv.conf" "$resolver"
elif [[ -e $resolver ]]; then
	mount --bind "$dir/resolv.conf" "$resolver"
fi

# Image layers are too large for memory. The box's directory may itself lie
# under one of these, so it is reached through the working directory.
cd "$dir"
for name in lib log tmp; do
	mkdir -p "var/$name"
	mount --no-canonicalize --bind "var/$name" "/var/$name"
done
if [[ ! -d $dir ]]; then
	mkdir -p "$dir"
	mount --no-canonicalize --bind . "$dir"
fi

# Runtimes expect shared mounts. The tie to the machine's was cut above.
mount --make-rshared /

echo ready
read -r || true
