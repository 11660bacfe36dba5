#!/usr/bin/env bash
# Fetches etcd, kube-apiserver, the other Kubernetes programs and Compose
# into bin/kube/bin, once. KUBEBUILDER_ASSETS names a directory to use instead.
set -euo pipefail
cd "$(dirname "$0")/.."
go=${GO:-go}
version=1.34
dir=$PWD/bin/kube

if [[ -n ${KUBEBUILDER_ASSETS:-} ]]; then
	echo "Using the Kubernetes programs in $KUBEBUILDER_ASSETS."
	exit 0
fi
# test-deps.sh has said that the tests which would use them are skipped.
if [[ $(uname -s) != Linux || $EUID != 0 ]]; then
	exit 0
fi
# The stamp is written last, so that a download that broke off is done again.
stamp=$dir/fetched-$version-with-compose
if [[ -e $stamp ]]; then
	exit 0
fi

echo "Fetching Kubernetes $version into bin/kube"
rm -rf "$dir"
if command -v micromamba >/dev/null; then
	micromamba create -q -y -p "$dir" -c conda-forge \
		"kubernetes-server=$version" "kubernetes-node=$version" "kubernetes-client=$version" etcd kubernetes-helm docker-compose
else
	assets=$("$go" run sigs.k8s.io/controller-runtime/tools/setup-envtest@release-0.22 \
		use "$version.x" --bin-dir "$dir/envtest" -p path)
	mkdir -p "$dir/bin"
	ln -s "$assets"/* "$dir/bin"
	# setup-envtest leaves its directories read-only, which would stop `make clean`.
	chmod -R u+w "$dir"
	command -v helm >/dev/null || GOBIN=$dir/bin "$go" install helm.sh/helm/v3/cmd/helm@v3.19.0
	echo "setup-envtest has no kubelet: the test on a whole cluster needs micromamba, or a kubelet on PATH."
fi
touch "$stamp"
