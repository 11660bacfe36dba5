// Package group holds what replicas share: a Lease, certificates, and which VIPs each one
// serves. Nothing in it is on the path of traffic. A [Group] runs until its context ends.
package group

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"maps"
	"net/netip"
	"reflect"
	"slices"
	"strings"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/kube"
	"github.com/tsappliance/tsappliance/internal/pki"
	"github.com/tsappliance/tsappliance/internal/retry"
)

// The keys of the shared Secret.
const (
	keyOwner    = "owner-id"
	keyAccount  = "acme-account.key.pem"
	keyServices = "services"
	// keyServiceTags is written with keyServices. Earlier releases wrote only that one.
	keyServiceTags = "service-tags"
	// keyMissing holds, in nanoseconds, how long leaders have found each Service without an object.
	keyMissing = "missing-for"
	// keyHolders has who holds which names, hosts and addresses, as exposure.Holders.
	keyHolders = "holders"
	// keyDomain has the certificate of the user's own domain, and the names of its records.
	keyDomain = "domain"
	// keyServes is followed by a pod's name.
	keyServes = "serves."
)

// isSharedKey reports whether replicas put key into the shared Secret.
func isSharedKey(key string) bool {
	fixed := []string{keyOwner, keyAccount, keyServices, keyServiceTags, keyMissing, keyHolders, keyDomain}
	return slices.Contains(fixed, key) || strings.HasPrefix(key, keyServes)
}

const (
	// A replica repeats what it serves every restateAfter. One that has not for
	// forgetAfter is gone for good.
	restateAfter = time.Minute
	forgetAfter  = 3 * restateAfter
)

// serves is one replica's word on the VIPs that it is active on.
type serves struct {
	// At makes each repetition differ. It is the writer's clock, so it is never compared with ours.
	At   time.Time                     `json:"at"`
	VIPs map[exposure.VIP][]netip.Addr `json:"vips"`
}

// sighting is a serves key of the shared Secret, and when this replica saw it change.
type sighting struct {
	text  []byte
	vips  map[exposure.VIP][]netip.Addr
	since time.Time
}

// Group is the replicas that share a Lease, and the Secrets that are named after it.
type Group struct {
	client *kube.Client
	log    *zap.Logger
	self   string // our key in the shared Secret
	lease  *lease
	shared *sharedSecret
	shards [certificateShards]*sharedSecret

	mu        sync.Mutex
	expiries  map[string]time.Time // of certificates, by their PEM
	sightings map[string]sighting
	due       []exposure.ServiceName // those whose certificates may be pruned
}

// New contacts nothing. It makes client write as the group.
func New(client *kube.Client, name string, log *zap.Logger) (*Group, error) {
	account, err := pki.NewAccountKey()
	if err != nil {
		return nil, err
	}
	client.WriteAsGroup(name)
	pod := cmp.Or(client.Pod().Name, rand.Text())
	g := &Group{
		client: client, log: log, self: keyServes + kube.SecretKey(pod), shared: newSharedSecret(client, name+"-shared", log),
		lease: &lease{
			client: client, ref: client.Ref(kube.KindLease, name), log: log, wake: make(chan struct{}, 1),
			holder: pod + "_" + cmp.Or(client.Pod().UID, rand.Text()),
		},
	}
	g.shared.founding = map[string][]byte{keyOwner: []byte(client.Manager() + "-" + rand.Text()), keyAccount: account}
	for i := range g.shards {
		g.shards[i] = newSharedSecret(client, fmt.Sprint(name, "-certs-", i), log)
	}
	return g, nil
}

func (g *Group) secrets() []*sharedSecret {
	return append(g.shards[:len(g.shards):len(g.shards)], g.shared)
}

// Run campaigns, and keeps the Secrets in step, until ctx ends.
func (g *Group) Run(ctx context.Context, changed func()) error {
	var running sync.WaitGroup
	running.Go(func() { g.lease.run(ctx, changed) })
	for _, s := range g.secrets() {
		running.Go(func() {
			_ = s.Run(ctx, changed, s.save) // no replica displaces another
			s.SaveLast(ctx, s.save, "what this replica had to share was not saved")
		})
	}
	for retry.Sleep(ctx, restateAfter/2, nil) {
		changed() // words and certificates expire
	}
	running.Wait()
	return nil
}

// Leading reports whether this replica holds the Lease.
func (g *Group) Leading() bool {
	_, leading := g.lease.state()
	return leading
}

// Owner returns the group's name in owner references, or "" until it has one.
func (g *Group) Owner() string {
	data, _ := g.shared.read()
	return string(data[keyOwner])
}

// Shared returns what the other replicas have said. Its Owned is not nil.
func (g *Group) Shared() exposure.Shared {
	data, _ := g.shared.read()
	shared := exposure.Shared{Served: map[exposure.VIP][]netip.Addr{}}
	if json.Unmarshal(data[keyServices], &shared.Owned) != nil || shared.Owned == nil {
		shared.Owned = map[exposure.ServiceName]bool{}
	}
	if text := data[keyServiceTags]; len(text) > 0 && (json.Unmarshal(text, &shared.Tags) != nil || shared.Tags == nil) {
		shared.Tags = map[exposure.ServiceName][]string{}
	}
	for key, seen := range g.observe() {
		if key != g.self && time.Since(seen.since) < forgetAfter {
			maps.Copy(shared.Served, seen.vips)
		}
	}
	return shared
}

// observe returns what each replica serves, by its key. The caller must not change it.
func (g *Group) observe() map[string]sighting {
	g.mu.Lock()
	defer g.mu.Unlock()
	data, _ := g.shared.read()
	sightings := map[string]sighting{}
	for key, text := range data {
		if !strings.HasPrefix(key, keyServes) {
			continue
		}
		seen, known := g.sightings[key]
		if !known || !bytes.Equal(seen.text, text) {
			seen = sighting{text: text, since: time.Now()}
			var word serves
			if json.Unmarshal(text, &word) == nil {
				seen.vips = word.VIPs
			}
		}
		sightings[key] = seen
	}
	g.sightings = sightings
	return sightings
}

// ShareServices tells the replicas which Services are the group's, and which tags they have.
func (g *Group) ShareServices(owned map[exposure.ServiceName]bool, tags map[exposure.ServiceName][]string) {
	ownedText, _ := json.Marshal(owned) // names always encode
	tagsText, _ := json.Marshal(tags)
	if data, _ := g.shared.read(); !bytes.Equal(data[keyServices], ownedText) || !bytes.Equal(data[keyServiceTags], tagsText) {
		g.shared.post(map[string][]byte{keyServices: ownedText, keyServiceTags: tagsText})
	}
}

// Holders returns what a leader last gave to ShareHolders, and whether that is known yet.
func (g *Group) Holders() (encoded []byte, isKnown bool) {
	data, synced := g.shared.read()
	return data[keyHolders], synced
}

// ShareHolders is for the leader.
func (g *Group) ShareHolders(encoded []byte) { g.shared.post(map[string][]byte{keyHolders: encoded}) }

// Record shares what this replica serves. It stands for the Lease only while it is
// on the tailnet and knows what to expose, since a leader speaks for all.
func (g *Group) Record(report exposure.Report) (problems []exposure.Problem) {
	synced := true
	for _, s := range g.secrets() {
		synced = synced && s.Feed.State().Synced
		write, watch := s.Problems()
		problems = append(problems, watch, write)
	}
	fit := synced && len(report.Plan.Addrs) > 0 && !report.Draining && !report.Incomplete
	problems = append(problems, g.lease.stand(fit && !report.Has(exposure.ControlUnreachable)))
	if fit && !report.Has(exposure.Starting) {
		g.state(report)
		g.prune(report.Plan.WantedCertificates)
	}
	if !synced {
		problems = append(problems, exposure.Wait("reading what the replicas share"))
	}
	var news []exposure.Problem
	for _, p := range problems {
		if p.Reason != "" && !slices.Contains(report.Problems, p) && !slices.Contains(news, p) {
			news = append(news, p)
		}
	}
	return news
}

func (g *Group) state(report exposure.Report) {
	word := serves{time.Now(), map[exposure.VIP][]netip.Addr{}}
	for _, site := range report.Plan.VIPs {
		if site.State == exposure.VIPTaking {
			word.VIPs[site.VIP] = site.Addrs
		}
	}
	sightings := g.observe()
	last := sightings[g.self]
	if len(word.VIPs)+len(last.vips) == 0 || reflect.DeepEqual(word.VIPs, last.vips) && time.Since(last.since) < restateAfter {
		return
	}
	changes := map[string][]byte{}
	for key, seen := range sightings {
		if time.Since(seen.since) > forgetAfter {
			changes[key] = nil
		}
	}
	changes[g.self], _ = json.Marshal(word) // addresses always encode
	g.shared.post(changes)
}

// Format prints none of the keys that the replicas share.
func (*Group) Format(f fmt.State, _ rune) { fmt.Fprint(f, "[group of replicas]") }
