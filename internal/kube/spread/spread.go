// Package spread keeps in Kubernetes what pods need to share apps: a Lease for each pod, and one Secret with the
// placement's Table and the pods' certificate. What they mean is left to package placement. It stops with [Store.Watch].
package spread

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"strings"
	"sync"
	"time"

	"go.uber.org/zap"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/kube"
	"github.com/tsappliance/tsappliance/internal/placement"
	"github.com/tsappliance/tsappliance/internal/podlink"
)

const (
	// labelPods has the value of --lease on each pod's Lease.
	labelPods      = "tsappliance.io/pods"
	annotationAddr = "tsappliance.io/address"
	annotationMood = "tsappliance.io/state"
	// The keys of the Secret.
	keyTable, keyCertificate = "placement", "pods.pem"
)

// Store is a placement.Store. Only Seen and Problems may be called beside its other methods.
type Store struct {
	// Link gets the certificate once that has been read.
	Link *podlink.Link

	client        *kube.Client
	name          string
	ref           kube.Ref
	leases, table *kube.Feed
	changed       func() // set by Watch, before the watches start

	// lease is this pod's as it was last written, and secret as it was last read.
	lease       coordinationv1.Lease
	secret      corev1.Secret
	certificate []byte
}

// New contacts nothing.
func New(client *kube.Client, name string, log *zap.Logger) *Store {
	client = client.Unqueued() // a pod that starts hundreds of nodes must still renew its Lease in time
	s := &Store{Link: new(podlink.Link), client: client, name: name, ref: client.Ref(kube.KindSecret, name+"-placement")}
	changed := func() { s.changed() }
	s.leases = kube.NewFeed(client, client.Ref(kube.KindLease, ""), kube.New[coordinationv1.Lease], log, changed)
	s.leases.Labels = labelPods + "=" + name
	s.table = kube.NewFeed(client, s.ref, kube.New[corev1.Secret], log, changed)
	return s
}

// IDOf returns an ID that a pod keeps when its container restarts, if its UID is known.
func IDOf(pod kube.Pod) placement.PodID {
	const longest = 150
	name := cmp.Or(pod.Name, "pod")
	sum := sha256.Sum256([]byte(cmp.Or(pod.UID, rand.Text())))
	return placement.PodID(fmt.Sprintf("%s.%x", strings.TrimRight(name[:min(len(name), longest)], "-."), sum[:4]))
}

// Format prints no key, whatever the verb.
func (s *Store) Format(f fmt.State, _ rune) { fmt.Fprint(f, s.ref.String()) }

// Watch implements placement.Store.
func (s *Store) Watch(ctx context.Context, changed func()) {
	s.changed = changed
	var watching sync.WaitGroup
	watching.Go(func() { s.leases.Run(ctx) })
	s.table.Run(ctx)
	watching.Wait()
}

// Seen implements placement.Store.
func (s *Store) Seen() (members []placement.Member, version string, synced bool) {
	leases, table := s.leases.State(), s.table.State()
	for _, lease := range leases.Objects {
		if m := memberIn(lease.(*coordinationv1.Lease)); s.leaseOf(m.Pod).Name == lease.GetName() {
			members = append(members, m)
		}
	}
	for _, secret := range table.Objects {
		version = secret.GetResourceVersion()
	}
	return members, version, leases.Synced && table.Synced
}

// Problems explains the failure of a request, which may be nil, and those of the watches.
func (s *Store) Problems(failure error) (problems []exposure.Problem) {
	refused, _ := errors.AsType[refusal](failure)
	for _, p := range []exposure.Problem{refused.problem, s.leases.State().Problem, s.table.State().Problem} {
		if p.Reason != "" {
			problems = append(problems, p)
		}
	}
	return problems
}

// refusal is a request that has failed.
type refusal struct {
	error
	problem exposure.Problem
}

func explain(err error, ref kube.Ref, verbs ...string) error {
	if err == nil {
		return nil
	} else if apierrors.IsConflict(err) || apierrors.IsAlreadyExists(err) || apierrors.IsNotFound(err) {
		return placement.ErrChanged
	}
	return refusal{err, kube.Access{Ref: ref, Verbs: verbs}.Explain(err, exposure.GroupNotSynced)}
}

func (s *Store) explainLease(err error) error {
	return explain(err, s.client.Ref(kube.KindLease, ""), "get", "create", "update", "delete")
}

func (s *Store) leaseOf(pod placement.PodID) kube.Ref {
	return s.client.Ref(kube.KindLease, s.name+"-"+string(pod))
}

func memberIn(lease *coordinationv1.Lease) placement.Member {
	return placement.Member{
		Contact: placement.Contact{Pod: placement.PodID(ptr.Deref(lease.Spec.HolderIdentity, "")), Addr: lease.Annotations[annotationAddr]},
		Mood:    placement.Mood(lease.Annotations[annotationMood]), Version: lease.ResourceVersion,
	}
}

// Member implements placement.Store.
func (s *Store) Member(ctx context.Context, pod placement.PodID) (placement.Member, error) {
	var lease coordinationv1.Lease
	if err := s.client.Get(ctx, s.leaseOf(pod), &lease); err != nil && !apierrors.IsNotFound(err) {
		return placement.Member{}, s.explainLease(err)
	}
	return memberIn(&lease), nil
}

// Renew implements placement.Store. It is one request, unless the last has failed.
func (s *Store) Renew(ctx context.Context, m placement.Member) error {
	ref, last := s.leaseOf(m.Pod), s.lease
	s.lease = coordinationv1.Lease{}
	if last.ResourceVersion == "" {
		if err := s.client.Get(ctx, ref, &last); err != nil && !apierrors.IsNotFound(err) {
			return s.explainLease(err)
		}
	}
	next := coordinationv1.Lease{TypeMeta: kube.TypeMeta(kube.KindLease), ObjectMeta: s.client.MetadataFor(new(metav1.ObjectMeta))}
	next.Name, next.ResourceVersion = ref.Name, last.ResourceVersion
	next.Labels[labelPods] = s.name
	maps.Copy(next.Annotations, map[string]string{annotationAddr: m.Addr, annotationMood: string(m.Mood)})
	next.Spec = coordinationv1.LeaseSpec{
		HolderIdentity: new(string(m.Pod)), RenewTime: new(metav1.NowMicro()), LeaseDurationSeconds: new(int32(placement.LostAfter / time.Second)),
	}
	if err := s.client.Save(ctx, ref, &next); err != nil {
		return s.explainLease(err)
	}
	s.lease = next
	return nil
}

// Remove implements placement.Store.
func (s *Store) Remove(ctx context.Context, pod placement.PodID) error {
	if err := s.client.Delete(ctx, s.leaseOf(pod)); !apierrors.IsNotFound(err) {
		return s.explainLease(err)
	}
	return nil
}

// Read implements placement.Store.
func (s *Store) Read(ctx context.Context) (table placement.Table, version string, err error) {
	s.secret = corev1.Secret{}
	if err := s.client.GetOrCreate(ctx, s.ref, &s.secret); err != nil {
		return table, "", explain(err, s.ref, kube.KeptVerbs...)
	}
	if pem := s.secret.Data[keyCertificate]; !bytes.Equal(pem, s.certificate) && s.Link.Use(pem) == nil {
		s.certificate = pem
	}
	if json.Unmarshal(s.secret.Data[keyTable], &table) != nil {
		table = placement.Table{}
	}
	return table, s.secret.ResourceVersion, nil
}

// Write implements placement.Store.
func (s *Store) Write(ctx context.Context, table placement.Table, version string) (string, error) {
	text, err := json.Marshal(table)
	if err == nil && s.certificate == nil {
		s.certificate, err = podlink.NewCertificate()
		err = cmp.Or(err, s.Link.Use(s.certificate))
	}
	if err != nil {
		return "", err
	}
	next := corev1.Secret{ObjectMeta: s.client.MetadataFor(&s.secret), Data: map[string][]byte{keyTable: text, keyCertificate: s.certificate}}
	next.ResourceVersion = version
	err = s.client.Merge(ctx, s.ref, &next)
	return next.ResourceVersion, explain(err, s.ref, kube.KeptVerbs...)
}

// Dissolve deletes the Leases and the Secret, once no pod runs.
func (s *Store) Dissolve(ctx context.Context) error {
	leases, err := kube.List[coordinationv1.Lease](ctx, s.client, s.client.Ref(kube.KindLease, ""), s.leases.Labels)
	errs := []error{err}
	for i := range leases {
		if !s.client.IsAnotherInstances(&leases[i]) {
			errs = append(errs, s.client.Remove(ctx, kube.RefOf(kube.KindLease, &leases[i])))
		}
	}
	var secret corev1.Secret
	err = s.client.Get(ctx, s.ref, &secret)
	if err == nil && !s.client.IsAnotherInstances(&secret) && (len(secret.Data) > 0 || s.client.HasWritten(&secret)) {
		_, err = s.client.RemoveKeys(ctx, &secret, func(key string) bool { return key == keyTable || key == keyCertificate })
	}
	if !apierrors.IsNotFound(err) {
		errs = append(errs, err)
	}
	return errors.Join(errs...)
}
