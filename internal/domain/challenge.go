package domain

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/mholt/acmez/v3/acme"
	"go.uber.org/zap"

	"github.com/tsappliance/tsappliance/internal/domain/dnszone"
	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/retry"
)

const (
	// propagationLimit is how long the zone's name servers may take to serve a record.
	propagationLimit = 3 * time.Minute
	// cleanupGrace is how long the removal of the challenges' records may delay a stop.
	cleanupGrace = 2 * time.Second
)

// proof is one name's challenge, and the record that meets it.
type proof struct {
	authorization acme.Authorization
	challenge     acme.Challenge
	record        dnszone.Record
}

// authorize meets the challenges of an order. The wildcard's and the domain's have two values at one name.
func (a *authority) authorize(ctx context.Context, account acme.Account, order acme.Order) error {
	proofs, err := a.pendingProofs(ctx, account, order)
	if err != nil {
		return err
	}
	if a.cfg.ChallengeGap == 0 {
		return a.prove(ctx, account, proofs)
	}
	for i := range proofs {
		if i > 0 && !retry.Sleep(ctx, a.cfg.ChallengeGap, nil) {
			return ctx.Err()
		}
		if err := a.prove(ctx, account, proofs[i:i+1]); err != nil {
			return err
		}
	}
	return nil
}

func (a *authority) pendingProofs(ctx context.Context, account acme.Account, order acme.Order) (proofs []proof, err error) {
	name, err := a.cfg.Resolver.Follow(ctx, "_acme-challenge."+a.cfg.Name)
	if err != nil {
		return nil, err
	}
	for _, url := range order.Authorizations {
		authorization, err := a.client.GetAuthorization(ctx, account, url)
		if err != nil {
			return nil, err
		}
		if authorization.Status == acme.StatusValid {
			continue
		}
		i := slices.IndexFunc(authorization.Challenges, func(c acme.Challenge) bool { return c.Type == acme.ChallengeTypeDNS01 })
		if i < 0 {
			return nil, exposure.Mistakef("the authority offers no DNS-01 challenge").Cure("give --acme-directory one that does")
		}
		challenge := authorization.Challenges[i]
		proofs = append(proofs, proof{authorization, challenge, dnszone.Record{Name: name, Type: dnszone.TXT, Value: challenge.DNS01KeyAuthorization()}})
	}
	return proofs, nil
}

func (a *authority) prove(ctx context.Context, account acme.Account, proofs []proof) error {
	cleanupCtx, cancel := outlasting(ctx, cleanupGrace)
	defer cancel()
	for _, p := range proofs {
		defer a.cleanUp(cleanupCtx, p.record) // even if Add fails, since its answer may have been lost
		if err := a.cfg.Provider.Add(ctx, p.record); err != nil {
			return fmt.Errorf("add the TXT record of %s: %w", p.record.Name, err)
		}
	}
	deadline := time.Now().Add(propagationLimit)
	for _, p := range proofs {
		if err := a.cfg.Resolver.Await(ctx, p.record, deadline); err != nil {
			return err
		}
	}
	for _, p := range proofs {
		if _, err := a.client.InitiateChallenge(ctx, account, p.challenge); err != nil {
			return err
		}
	}
	for _, p := range proofs {
		if _, err := a.client.PollAuthorization(ctx, account, p.authorization); err != nil {
			return err
		}
	}
	return nil
}

// cleanUp does not log the error, since a provider may quote a credential in it.
func (a *authority) cleanUp(ctx context.Context, record dnszone.Record) {
	if err := a.cfg.Provider.Remove(ctx, record); err != nil {
		a.log.Warn("a challenge's TXT record may be left over; it does no harm", zap.String("name", record.Name))
	}
}

// outlasting returns a context that ends some time after ctx.
func outlasting(ctx context.Context, by time.Duration) (context.Context, context.CancelFunc) {
	longer, cancel := context.WithCancel(context.WithoutCancel(ctx))
	stop := context.AfterFunc(ctx, func() { time.AfterFunc(by, cancel) })
	return longer, func() {
		stop()
		cancel()
	}
}
