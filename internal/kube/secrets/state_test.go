package secrets_test

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/zap"
	corev1 "k8s.io/api/core/v1"
	"tailscale.com/ipn"
	"tailscale.com/tailcfg"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/kube"
	"github.com/tsappliance/tsappliance/internal/kube/secrets"
	"github.com/tsappliance/tsappliance/internal/testing/kubestub"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

var ref = kube.Ref{Kind: kube.KindSecret, Namespace: "shop", Name: "state"}

// pod is a State that runs, and has taken its Secret.
type pod struct {
	*secrets.State
	ipn.StateStore
	stop context.CancelFunc
	// wait returns what Run did.
	wait func() error
}

func newState(api *kubestub.Server, uid string) *secrets.State {
	return secrets.NewState(api.Client(uid, "shop"), ref.Name, zap.NewNop())
}

func startPod(t *testing.T, state *secrets.State) pod {
	ctx, stop := context.WithCancel(t.Context())
	done := make(chan error, 1)
	go func() { done <- state.Run(ctx, func() {}) }()
	wait := sync.OnceValue(func() error { return <-done })
	t.Cleanup(func() { _ = wait() }) // the tests that care have asked
	store, err := state.Open(ctx)
	must(t, err)
	return pod{state, store, stop, wait}
}

func (p pod) reports(reason exposure.Reason) bool {
	problems := p.Record(exposure.Report{Plan: new(exposure.Plan)})
	return slices.ContainsFunc(problems, func(p exposure.Problem) bool { return p.Reason == reason })
}

func stored(api *kubestub.Server) map[string]string {
	var secret corev1.Secret
	api.Get(ref, &secret)
	data := map[string]string{}
	for key, value := range secret.Data {
		data[key] = string(value)
	}
	return data
}

func TestOnlyTheNodesKeysAreWritten(t *testing.T) {
	t.Parallel()
	api := kubestub.Start(t)
	api.Put(ref, `{"data": {"authkey": "a2V5", "theirs": "eA==", "_daemon": "eA==", "https_endpoint": "eA=="}}`)
	p := startPod(t, newState(api, "first"))
	if key, err := p.ReadState("authkey"); string(key) != "key" {
		t.Errorf("the auth key is %q: %v", key, err)
	}
	must(t, p.WriteState("_serve/1", []byte("config")))
	must(t, p.WriteState("_daemon", nil))
	want := map[string]string{
		"authkey": "key", "theirs": "x", "_serve_1": "config",
		"pod_uid": "first", "tailscale_capver": fmt.Sprint(int(tailcfg.CurrentCapabilityVersion)),
	}
	api.Await("the Secret has the writes", func() bool { return maps.Equal(stored(api), want) })

	api.Delete(ref)
	delete(want, "authkey")
	delete(want, "theirs")
	api.Await("the Secret is restored", func() bool { return maps.Equal(stored(api), want) })
}

func TestTheStoreNeverWaitsForTheAPIServer(t *testing.T) {
	t.Parallel()
	api := kubestub.Start(t)
	p := startPod(t, newState(api, "first"))
	answer := make(chan struct{})
	var hangs atomic.Bool
	api.Admit(func(r kubestub.Request) error {
		if r.Verb == "patch" {
			hangs.Store(true)
			<-answer
		}
		return nil
	})
	must(t, p.WriteState(ipn.CurrentProfileStateKey, []byte("early")))
	api.Await("a save hangs", hangs.Load)
	began := time.Now()
	must(t, p.WriteState(ipn.CurrentProfileStateKey, []byte("late")))
	if got, _ := p.ReadState(ipn.CurrentProfileStateKey); string(got) != "late" || !p.reports(exposure.Starting) {
		t.Errorf("the store has %q, or counts as saved", got)
	}
	if waited := time.Since(began); waited > kube.RequestTimeout/2 {
		t.Error("the store waited", waited)
	}
	close(answer)
	api.Await("the later value is saved", func() bool {
		return stored(api)["_current-profile"] == "late" && !p.reports(exposure.Starting)
	})
}

func TestARefusedWriteIsReportedUntilItIsSaved(t *testing.T) {
	t.Parallel()
	api := kubestub.Start(t)
	p := startPod(t, newState(api, "first"))
	api.Admit(kubestub.Request.Forbidden)
	must(t, p.WriteState("_daemon", []byte("x")))
	api.Await("the refusal is reported", func() bool { return p.reports(exposure.MissingPermission) })
	api.Admit(nil)
	api.Await("it is saved", func() bool { return stored(api)["_daemon"] == "x" && !p.reports(exposure.MissingPermission) })
}

func TestTheLastWriteIsSavedAtShutdown(t *testing.T) {
	t.Parallel()
	api := kubestub.Start(t)
	p := startPod(t, newState(api, "first"))
	must(t, p.WriteState("_daemon", []byte("x")))
	p.stop()
	must(t, p.wait())
	if stored(api)["_daemon"] != "x" {
		t.Error("it is lost")
	}
}

func TestADisplacedPodStopsAndCannotComeBack(t *testing.T) {
	t.Parallel()
	api := kubestub.Start(t)
	first := startPod(t, newState(api, "first"))
	startPod(t, newState(api, "second"))
	for _, err := range []error{first.wait(), newState(api, "first").Run(t.Context(), func() {})} {
		if err == nil || !strings.Contains(err.Error(), "another pod has taken over") {
			t.Errorf("the first pod ends with %v", err)
		}
	}
	if holder := stored(api)["pod_uid"]; holder != "second" {
		t.Error("the holder is", holder)
	}
}

func TestAnUnwatchedPodOverwritesNoLaterHolder(t *testing.T) {
	t.Parallel()
	api := kubestub.Start(t)
	state := newState(api, "first")
	state.Unwatched = true
	first := startPod(t, state)
	var takeOver sync.Once
	api.Admit(func(r kubestub.Request) error {
		if r.Verb == "patch" { // between its read and its write
			takeOver.Do(func() { api.Put(ref, `{"data": {"pod_uid": "eA=="}}`) })
		}
		return nil
	})
	must(t, first.WriteState("_daemon", []byte("stale")))
	if err := first.wait(); err == nil || stored(api)["_daemon"] != "" || api.Count("list")+api.Count("watch") > 0 {
		t.Errorf("it ends with %v, and leaves %v", err, stored(api))
	}
}

func TestDeleteLeavesWhatIsNotTheNodes(t *testing.T) {
	t.Parallel()
	for data, want := range map[string]map[string]string{
		`{"_machinekey": "eA==", "pod_uid": "eA=="}`: nil,
		`{"_machinekey": "eA==", "tls.crt": "eA=="}`: {"tls.crt": "x"},
		`{"device_id": "eA=="}`:                      {"device_id": "x"},
	} {
		api := kubestub.Start(t)
		api.Put(ref, `{"data": `+data+`}`)
		must(t, newState(api, "cleanup").Delete(t.Context()))
		if exists := api.Get(ref, new(corev1.Secret)); exists != (want != nil) || !maps.Equal(stored(api), want) {
			t.Errorf("%s leaves %v", data, stored(api))
		}
	}
}
