package domain

import (
	"context"
	"crypto/x509"
	"fmt"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/tsappliance/tsappliance/internal/contain"
	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/pki"
	"github.com/tsappliance/tsappliance/internal/retry"
)

const (
	// The wait after an order that brought no certificate doubles from firstRetry to lastRetry.
	firstRetry = time.Minute
	lastRetry  = time.Hour
	// longestRest bounds the time after a certificate has come in which no other is ordered.
	longestRest = 6 * time.Hour
	// saveRetry is how soon a state that could not be written is tried again.
	saveRetry = 10 * time.Second
)

// certificate returns nothing unless the stored one is for the domain, and has not expired.
func (k *Keeper) certificate() (exposure.KeyPair, *x509.Certificate) {
	s := k.state.latest()
	if s == nil || s.leaf == nil || !time.Now().Before(s.leaf.NotAfter) || !covers(s.leaf, k.cfg.Name) {
		return exposure.KeyPair{}, nil
	}
	return exposure.KeyPair{Cert: s.Certificate, Key: s.Key}, s.leaf
}

func covers(leaf *x509.Certificate, domain string) bool {
	return !slices.ContainsFunc(Names(domain), func(name string) bool { return !slices.Contains(leaf.DNSNames, name) })
}

// attempts returns those that still count. Mended settings end a back-off, but not a pause that the authority has asked for.
func (k *Keeper) attempts() attempts {
	s := k.state.latest()
	if s == nil || s.Orders.Digest != k.cfg.Digest && s.Orders.PausedBy != k.cfg.Directory {
		return attempts{}
	}
	return s.Orders
}

// certificateProblem is the same on every replica, since it is made from what is stored. It may be empty.
func (k *Keeper) certificateProblem() exposure.Problem {
	_, leaf := k.certificate()
	past, origin := k.attempts(), exposure.DomainOrigin()
	next := past.Next.UTC().Format(time.RFC3339)
	var problem exposure.Problem
	switch unsaved := k.unsaved.Load(); {
	case unsaved != nil:
		problem = *unsaved
	case past.Failure != "":
		problem = exposure.NewProblem(origin, exposure.CertificateFailed, past.Failure, past.Cure+"; it is ordered again after "+next)
	case leaf != nil:
		return exposure.Problem{}
	case past.Unfinished > 0 && k.leads.Load() && !k.isOrdering.Load():
		message := fmt.Sprintf("the order for *.%s was cut short, and is placed again after %s", k.cfg.Name, next)
		return exposure.NewProblem(origin, exposure.CertificatePending, message, "wait").AsWarning()
	default:
		return exposure.NewProblem(origin, exposure.CertificatePending, "a certificate for *."+k.cfg.Name+" is awaited", "wait").AsWarning()
	}
	problem.Warning = leaf != nil
	return problem
}

func (k *Keeper) keepCertificate(ctx context.Context) {
	ca := newAuthority(k.cfg, k.log)
	defer ca.close()
	defer k.unsaved.Store(nil)
	var plan renewal
	for ctx.Err() == nil {
		var due time.Time
		if _, leaf := k.certificate(); leaf != nil && k.state.latest().Directory == k.cfg.Directory {
			plan = plan.review(ctx, ca, leaf)
			due = plan.at
		}
		wait := max(time.Until(due), time.Until(k.attempts().Next))
		if wait > 0 {
			retry.Sleep(ctx, min(wait, time.Minute), nil) // the clock may be set meanwhile
		} else if ctx.Err() == nil {
			k.order(ctx, ca)
		}
	}
}

// order stores the back-off first, so that a process which dies during each order does not place one at each start.
func (k *Keeper) order(ctx context.Context, ca *authority) {
	defer k.changed()
	before, attempt := k.state.latest().Orders, k.attempts()
	attempt.Digest, attempt.PausedBy = k.cfg.Digest, ""
	backoff := min(firstRetry<<min(max(attempt.Unfinished, 0), 16), lastRetry)
	attempt.Unfinished++
	attempt.Next = time.Now().Add(backoff)
	k.isOrdering.Store(true)
	defer k.isOrdering.Store(false)
	if err := k.begin(attempt); err != nil {
		k.unsaved.Store(new(k.explain(exposure.DomainOrigin(), exposure.CertificateFailed,
			fmt.Errorf("no certificate is ordered, since it could not be stored: %w", err), "make the state writable")))
		k.save(func(s *state) { s.Orders = before })
		retry.Sleep(ctx, saveRetry, nil)
		return
	}
	k.unsaved.Store(nil)
	k.log.Info("ordering a certificate")
	var got issued
	err := contain.Node(func() (err error) {
		got, err = ca.obtain(ctx, k.state.latest().Account, k.replaced())
		return err
	})
	if err == nil {
		k.keep(got)
	} else if ctx.Err() == nil {
		attempt.Next = time.Now().Add(backoff)
		k.noteFailure(attempt, ca, err)
	}
}

// begin stores an attempt, and an account's key if there is none.
func (k *Keeper) begin(attempt attempts) error {
	account := []byte(k.state.latest().Account)
	if _, err := parseAccountKey(string(account)); err != nil {
		if account, err = pki.NewAccountKey(); err != nil {
			return err
		}
	}
	return k.state.update(func(s *state) { s.Account, s.Orders = string(account), attempt })
}

// replaced returns the certificate that the next one renews, or nil.
func (k *Keeper) replaced() *x509.Certificate {
	if k.state.latest().Directory != k.cfg.Directory {
		return nil
	}
	_, leaf := k.certificate()
	return leaf
}

// keep leaves some time before the next order, whatever the authority advises.
func (k *Keeper) keep(got issued) {
	rest := min(got.leaf.NotAfter.Sub(got.leaf.NotBefore)/3, longestRest)
	k.save(func(s *state) {
		s.Certificate, s.Key, s.leaf, s.Directory = got.pair.Cert, got.pair.Key, got.leaf, k.cfg.Directory
		s.Orders = attempts{Digest: k.cfg.Digest, Next: time.Now().Add(rest)}
	})
	k.log.Info("got a certificate", zap.Time("expires", got.leaf.NotAfter))
}

func (k *Keeper) noteFailure(attempt attempts, ca *authority, err error) {
	if pause, paused := ca.pause.Current(); paused {
		err = exposure.Mistakef("%w", pause).Cure("wait")
		attempt.PausedBy = k.cfg.Directory
		if pause.Until.After(attempt.Next) {
			attempt.Next = pause.Until
		}
	}
	problem := k.explain(exposure.DomainOrigin(), exposure.CertificateFailed, fmt.Errorf("get a certificate for *.%s: %w", k.cfg.Name, err),
		"check that --acme-directory can be reached, and is trusted; for a private authority, set LEGO_CA_CERTIFICATES")
	attempt.Failure, attempt.Cure = problem.Message, problem.Cure
	k.save(func(s *state) { s.Orders = attempt })
}

func (k *Keeper) save(change func(*state)) {
	_ = k.state.update(change) // the store reports that it is behind, and catches up by itself
	k.changed()
}
