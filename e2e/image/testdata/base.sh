# Imports the image $1: a shell, ln, wget and both variants of iptables, from this
# machine's files. /sbin has the nft variant, and /legacy the other. Like many
# bases it names a user and a command, which the compat image must not inherit.
set -euo pipefail
mkdir -p "$HOME"/base/{bin,legacy,root,run,sbin,tmp}
cd "$HOME/base"

cp "$(command -v sh)" "$(command -v ln)" "$(command -v wget)" bin
cp "$(command -v xtables-nft-multi)" "$(command -v xtables-legacy-multi)" sbin
for name in iptables ip6tables; do
	ln -s xtables-nft-multi "sbin/$name"
	ln -s ../sbin/xtables-legacy-multi "legacy/$name"
done

shopt -s nullglob
extensions=(/usr/lib{,64,/*}/xtables/*.so)
mapfile -t libraries < <(ldd bin/* sbin/xtables-* "${extensions[@]}" | grep -oP '/\S+(?= \(0x)' | sort -u)
cp --parents --dereference "${extensions[@]}" "${libraries[@]}" .

tar -c . | podman import --quiet --change 'ENV PATH=/usr/local/bin:/sbin:/bin' \
	--change 'USER 1000' --change 'CMD ["/bin/sh"]' - "$1"
