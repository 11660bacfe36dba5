package domain

import (
	"context"
	"crypto/x509"
	"hash/crc32"
	"math"
	"time"

	"github.com/mholt/acmez/v3/acme"
)

const (
	adviceTimeout = 30 * time.Second
	// adviceInterval is how often the authority is asked when to renew, unless it says otherwise.
	adviceInterval = 6 * time.Hour
)

// renewal is when one certificate is to be replaced.
type renewal struct {
	leaf *x509.Certificate
	at   time.Time
	// askAt is when the authority is next asked for its advice (RFC 9773).
	askAt time.Time
}

// review renews at two thirds of the certificate's life, unless the authority advises another time.
func (r renewal) review(ctx context.Context, ca *authority, leaf *x509.Certificate) renewal {
	if r.leaf == nil || !r.leaf.Equal(leaf) {
		r = renewal{leaf: leaf, at: leaf.NotAfter.Add(-leaf.NotAfter.Sub(leaf.NotBefore) / 3)}
	}
	if time.Now().Before(r.askAt) {
		return r
	}
	ctx, cancel := context.WithTimeout(ctx, adviceTimeout)
	defer cancel()
	advice, err := ca.client.GetRenewalInfo(ctx, leaf)
	interval := adviceInterval
	if advice.RetryAfter != nil {
		interval = min(max(time.Until(*advice.RetryAfter), time.Minute), 24*time.Hour)
	}
	r.askAt = time.Now().Add(interval)
	if err == nil {
		r.at = advisedTime(leaf, advice)
	}
	return r
}

// advisedTime picks the same moment of a window after each restart. It leaves a quarter of the certificate's life for failures.
func advisedTime(leaf *x509.Certificate, advice acme.RenewalInfo) time.Time {
	window := advice.SuggestedWindow
	share := float64(crc32.ChecksumIEEE(leaf.Raw)) / math.MaxUint32
	at := window.Start.Add(time.Duration(share * float64(window.End.Sub(window.Start))))
	latest := leaf.NotAfter.Add(-leaf.NotAfter.Sub(leaf.NotBefore) / 4)
	if at.After(latest) {
		return latest
	}
	return at
}
