// Package kube tests the built binary against a real kube-apiserver and etcd,
// with no more rights than the chart's own Role gives it. There is no kubelet
// and no controller: a lab pod stands in for the pod, and a lab host answers on
// every ClusterIP.
//
// The tests need Linux, root, etcd, kube-apiserver and helm, and skip otherwise.
// They look for the programs in $KUBEBUILDER_ASSETS, then in bin/kube/bin, where
// `make deps` puts them, then on PATH.
package kube
