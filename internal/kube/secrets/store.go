// Package secrets saves Secrets in the background. A [State] keeps a node's identity in one, and keeps
// two pods from sharing it. Both it and a [Saver] work until the context of their Run ends.
package secrets

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"

	"go.uber.org/zap"
	"tailscale.com/ipn"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/kube"
	"github.com/tsappliance/tsappliance/internal/placement"
)

// These keys are the operator's, so either of us can take over the other's Secret.
const (
	keyDeviceID      = "device_id"
	keyDeviceFQDN    = "device_fqdn"
	keyDeviceIPs     = "device_ips"
	keyCapVer        = "tailscale_capver"
	keyPodUID        = "pod_uid"
	keyHTTPSEndpoint = "https_endpoint"
	keyAuthKey       = "authkey"
	noHTTPS          = "no-https"
)

// nodeKey matches the keys that are the node's. Any others are left to their owners.
var nodeKey = regexp.MustCompile(`^(_.*|profile-.*|device_.*|tsappliance-.*|acme-account\.key\.pem|.*\..*\.(crt|key))$`)

// State keeps a node's state in a Secret. tsnet writes state while it holds
// its main lock, so a write only changes memory, and Run saves it. Each save is one
// atomic patch, which leaves a Secret that starts whenever the process is killed.
type State struct {
	// Unwatched, set before Run, is for a Role that allows no watch. A pod then learns
	// that it is displaced only when it next looks.
	Unwatched bool
	// Term, set before Run, is for one of several pods that take turns with the Secret. A later Term displaces an earlier.
	Term placement.Term
	// Lease, set before use, names those pods.
	Lease string

	client *kube.Client
	saver  *Saver
	holder string // our pod's UID
	log    *zap.Logger
	opened chan struct{}
	// looked is when the Secret was last asked for. It belongs to Run.
	looked time.Time
	// displacedOutsider is set, before opened is closed, if the Secret was taken from a pod that does not take turns with this one.
	displacedOutsider bool

	mu   sync.Mutex
	data map[string][]byte
	// authKey is the user's, and is only read.
	authKey []byte
	// unsaved holds the keys that have changed since they were last saved.
	unsaved map[string]bool
}

// NewState contacts nothing.
func NewState(client *kube.Client, name string, log *zap.Logger) *State {
	return &State{
		client: client, saver: NewSaver(client, name, exposure.StateNotSaved, log), log: log,
		holder: cmp.Or(client.Pod().UID, rand.Text()), opened: make(chan struct{}), unsaved: map[string]bool{},
	}
}

// Beside returns the Secret that is named after s and suffix, for another node of the same process.
// It needs no right to list or watch: a pod that takes it over takes s first.
func (s *State) Beside(suffix string) *State {
	const longest = 253
	stem := s.Ref().Name[:min(len(s.Ref().Name), longest-len(suffix)-1)]
	other := NewState(s.client, strings.TrimRight(stem, ".")+"-"+suffix, s.log)
	other.holder, other.Lease, other.saver.pollEvery = s.holder, s.Lease, 2*time.Minute
	// No Role can name a Secret for each object that is to come.
	other.saver.need.Name, other.saver.need.Verbs = "", []string{"get", "create", "patch", "delete"}
	return other
}

// Open waits until Run or Claim has taken the Secret, and returns it as tsnet's store.
func (s *State) Open(ctx context.Context) (ipn.StateStore, error) {
	select {
	case <-s.opened:
		return store{s}, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// Record notes the node's name and addresses in the Secret. The appliance is not
// ready until its identity has been saved.
func (s *State) Record(report exposure.Report) (problems []exposure.Problem) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if plan := report.Plan; len(plan.Addrs) > 0 {
		addrs, _ := json.Marshal(plan.Addrs) // addresses always encode
		s.setLocked(keyDeviceID, []byte(report.NodeID))
		s.setLocked(keyDeviceFQDN, []byte(plan.FQDN+"."))
		s.setLocked(keyDeviceIPs, addrs)
		var endpoint []byte
		if plan.Certified(plan.FQDN) && slices.ContainsFunc(plan.Listeners, func(l exposure.PlannedListener) bool { return l.TLS }) {
			endpoint = []byte(plan.FQDN)
		} else if !report.Has(exposure.CertificatePending) {
			endpoint = []byte(noHTTPS)
		}
		s.setLocked(keyHTTPSEndpoint, endpoint)
	}
	if s.data == nil || s.unsaved[string(ipn.CurrentProfileStateKey)] || s.unsaved[keyDeviceID] {
		problems = append(problems, exposure.Wait("the node's identity is not in its Secret yet"))
	}
	// The watches report an API server that is away, but there may be none.
	if problem := cmp.Or(s.saver.Problems()); problem.Reason != "" && !slices.Contains(report.Problems, problem) {
		problems = append(problems, problem)
	}
	return problems
}

// setLocked removes the key if value is empty.
func (s *State) setLocked(key string, value []byte) {
	if bytes.Equal(s.data[key], value) {
		return
	}
	if len(value) == 0 {
		delete(s.data, key)
	} else {
		s.data[key] = bytes.Clone(value)
	}
	s.unsaved[key] = true
	s.saver.Wake()
}

// store is a State as tsnet sees it.
type store struct{ *State }

func (s store) ReadState(key ipn.StateKey) ([]byte, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	value, ok := s.data[kube.SecretKey(string(key))]
	if key == keyAuthKey {
		return s.authKey, nil
	} else if !ok {
		return nil, ipn.ErrStateNotExist
	}
	return bytes.Clone(value), nil
}

func (s store) WriteState(key ipn.StateKey, value []byte) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.setLocked(kube.SecretKey(string(key)), value)
	return nil
}

// WriteTLSCertAndKey keeps a certificate from ever being saved without its key.
func (s store) WriteTLSCertAndKey(domain string, cert, key []byte) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.setLocked(kube.SecretKey(domain+".crt"), cert)
	s.setLocked(kube.SecretKey(domain+".key"), key)
	return nil
}

// Format prints only the Secret's name, whatever the verb. tsnet puts its store in errors.
func (s *State) Format(f fmt.State, _ rune) { fmt.Fprint(f, s.Ref().String()) }
