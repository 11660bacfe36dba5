// Package domain keeps a wildcard certificate for the user's own domain, by ACME's DNS-01, and the records
// of the hosts under it. Its caller says where that is stored, whether this replica leads, and which hosts there are.
// A [Keeper] works until the context of [Keeper.Run] ends.
package domain

import (
	"context"
	"crypto/x509"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/tsappliance/tsappliance/internal/contain"
	"github.com/tsappliance/tsappliance/internal/domain/dnszone"
	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/retry"
)

// Config is fixed for the life of a Keeper.
type Config struct {
	// Name is the domain, in lower case.
	Name string
	// Directory is the URL of the authority's. Email may be empty.
	Directory, Email string
	// Roots, if set, verify the authority's API in place of the system's.
	Roots    *x509.CertPool
	Provider dnszone.Provider
	// ChallengeGap, unless it is zero, has one challenge's record removed this long before the next is added.
	ChallengeGap time.Duration
	Resolver     dnszone.Resolver
	// Credentials are cut out of every message.
	Credentials []string
	// Digest changes with the settings that an order depends on. A failed order is then repeated at once.
	Digest string

	// ExtraRecords, if set, is the file in which headscale looks for records.
	ExtraRecords string
	// Zone, if set, is where records are kept.
	Zone dnszone.Editor
}

// Format prints no credential, whatever the verb.
func (c Config) Format(f fmt.State, _ rune) { fmt.Fprint(f, c.Name) }

// Names returns those that the certificate of a domain is valid for.
func Names(domain string) []string { return []string{"*." + domain, domain} }

// Keeper keeps the certificate and the records of one domain.
type Keeper struct {
	cfg     Config
	log     *zap.Logger
	changed func()
	state   storedState
	// unsaved is why no order can be placed, or nil.
	unsaved atomic.Pointer[exposure.Problem]
	// isOrdering is set while this process has an order under way.
	isOrdering atomic.Bool
	goal       atomic.Pointer[Goal]
	writers    []*recordWriter

	leadChanged chan struct{}
	leads       atomic.Bool
}

// New contacts nothing. The Keeper calls changed, which must not block, when Supplied or Problems may have.
func New(cfg Config, log *zap.Logger, changed func()) *Keeper {
	k := &Keeper{cfg: cfg, log: log.With(zap.String("domain", cfg.Name)), changed: changed, leadChanged: make(chan struct{}, 1)}
	k.goal.Store(new(Goal))
	if cfg.ExtraRecords != "" {
		k.addWriter("--extra-records", recordFile{cfg.ExtraRecords})
	}
	if cfg.Zone != nil {
		k.addWriter("--dns-records", &recordZone{editor: cfg.Zone, domain: cfg.Name})
	}
	return k
}

// Format prints no credential and no key, whatever the verb.
func (k *Keeper) Format(f fmt.State, _ rune) { fmt.Fprint(f, k.cfg.Name) }

// Load takes what is in store, which is also where the Keeper writes from now on. A replica calls it whenever another may have written.
func (k *Keeper) Load(store Store) { k.state.load(store, k.log) }

// IsLoaded reports whether Load has found out what is stored.
func (k *Keeper) IsLoaded() bool { return k.state.latest() != nil }

// Lead says whether this process is the one to order and to write records.
func (k *Keeper) Lead(leads bool) {
	leads = leads && k.IsLoaded()
	if k.leads.Swap(leads) != leads {
		retry.Wake(k.leadChanged)
	}
}

// KeepsRecords reports whether there is a use for Pursue.
func (k *Keeper) KeepsRecords() bool { return len(k.writers) > 0 }

// Pursue sets the records that there should be. The caller must not change goal afterwards.
func (k *Keeper) Pursue(goal Goal) {
	if reflect.DeepEqual(k.goal.Swap(&goal), &goal) {
		return
	}
	for _, w := range k.writers {
		retry.Wake(w.wake)
	}
}

// Run does the leader's work whenever this process leads.
func (k *Keeper) Run(ctx context.Context) {
	for ctx.Err() == nil {
		if k.leads.Load() {
			k.runAsLeader(ctx)
		} else {
			k.awaitLeadChange(ctx)
		}
	}
}

// awaitLeadChange may return early. It tells of the certificate's expiry, which nothing else would.
func (k *Keeper) awaitLeadChange(ctx context.Context) {
	wait := time.Minute
	if _, leaf := k.certificate(); leaf != nil {
		wait = min(wait, time.Until(leaf.NotAfter))
	}
	retry.Sleep(ctx, wait, k.leadChanged)
	k.changed()
}

func (k *Keeper) runAsLeader(ctx context.Context) {
	var working sync.WaitGroup
	defer working.Wait()
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	working.Go(contain.Worker(ctx, func() { k.keepCertificate(ctx) }))
	for _, w := range k.writers {
		working.Go(contain.Worker(ctx, func() { k.keepRecords(ctx, w) }))
	}
	for k.leads.Load() && ctx.Err() == nil {
		k.awaitLeadChange(ctx)
	}
}

// Supplied returns the certificate. It has no Pair while none is valid.
func (k *Keeper) Supplied() exposure.Supplied {
	pair, leaf := k.certificate()
	supplied := exposure.Supplied{Origin: exposure.DomainOrigin(), Pair: pair, Names: Names(k.cfg.Name)}
	supplied.IsFailing = leaf == nil && k.certificateProblem().Reason == exposure.CertificateFailed
	return supplied
}

// Problems returns those of the certificate and of the records.
func (k *Keeper) Problems() (problems []exposure.Problem) {
	if problem := k.certificateProblem(); problem.Reason != "" {
		problems = append(problems, problem)
	}
	for _, w := range k.writers {
		problems = slices.Concat(problems, *w.problems.Load())
	}
	return problems
}

// explain makes a Problem that holds no credential. cure is for an error that brings none.
func (k *Keeper) explain(origin exposure.Origin, reason exposure.Reason, err error, cure string) exposure.Problem {
	const longest = 1000
	if !exposure.HasCure(err) {
		err = exposure.Mistakef("%w", err).Cure("%s", cure)
	}
	problem := exposure.ProblemFrom(origin, reason, err)
	for _, credential := range k.cfg.Credentials {
		problem.Message = strings.ReplaceAll(problem.Message, credential, "[redacted]")
	}
	problem.Message = strings.ToValidUTF8(problem.Message[:min(len(problem.Message), longest)], "")
	return problem
}
