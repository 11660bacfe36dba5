package domain

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"net/http"
	"time"

	"github.com/mholt/acmez/v3/acme"
	"go.uber.org/zap"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/retry"
)

const orderTimeout = 20 * time.Minute

var authorityLimits = retry.Limits{Server: "the certificate authority", Default: time.Minute, Growth: time.Hour, Max: 7 * 24 * time.Hour}

// authority places orders with an ACME server.
type authority struct {
	cfg       Config
	log       *zap.Logger
	client    *acme.Client
	pause     *retry.Pause
	transport *http.Transport
}

// issued is a new certificate.
type issued struct {
	pair exposure.KeyPair
	leaf *x509.Certificate
}

func newAuthority(cfg Config, log *zap.Logger) *authority {
	a := &authority{cfg: cfg, log: log, pause: retry.NewPause(authorityLimits)}
	a.transport = &http.Transport{Proxy: http.ProxyFromEnvironment, TLSClientConfig: &tls.Config{RootCAs: cfg.Roots}, IdleConnTimeout: time.Minute}
	a.client = &acme.Client{
		Directory: cfg.Directory, UserAgent: "tsappliance", PollInterval: time.Second,
		HTTPClient: &http.Client{Timeout: time.Minute, Transport: retry.Transport{Pause: a.pause, Next: a.transport}},
	}
	return a
}

func (a *authority) close() { a.transport.CloseIdleConnections() }

func parseAccountKey(text string) (*ecdsa.PrivateKey, error) {
	block, _ := pem.Decode([]byte(text))
	if block == nil {
		return nil, errors.New("the account's key is not in PEM")
	}
	return x509.ParseECPrivateKey(block.Bytes)
}

// obtain places one order. replaced may be nil.
func (a *authority) obtain(ctx context.Context, accountKey string, replaced *x509.Certificate) (issued, error) {
	ctx, cancel := context.WithTimeout(ctx, orderTimeout)
	defer cancel()
	account, err := a.account(ctx, accountKey)
	if err != nil {
		return issued{}, refused("open the account", err, "check --acme-email; an authority that needs an external account cannot be used")
	}
	order, err := a.place(ctx, account, replaced)
	if err != nil {
		return issued{}, refused("place the order", err, "check that --domain is a domain of yours, which this authority certifies")
	}
	if err := a.authorize(ctx, account, order); err != nil {
		return issued{}, refused("prove the domain", err, "check that the provider's variables are for the zone that the public sees, and its CAA records")
	}
	got, err := a.collect(ctx, account, order)
	if err != nil {
		return issued{}, refused("collect the certificate", err, "check the domain's CAA records, and this host's clock")
	}
	return got, nil
}

// refused adds the cure only if the authority itself has objected.
func refused(action string, err error, cure string) error {
	if problem, ok := errors.AsType[acme.Problem](err); ok {
		return exposure.Mistakef("%s: %w", action, problem).Cure("%s", cure)
	}
	return fmt.Errorf("%s: %w", action, err)
}

// account finds the key's account, or makes one.
func (a *authority) account(ctx context.Context, keyPEM string) (acme.Account, error) {
	key, err := parseAccountKey(keyPEM)
	if err != nil {
		return acme.Account{}, err
	}
	account := acme.Account{PrivateKey: key, TermsOfServiceAgreed: true}
	if a.cfg.Email != "" {
		account.Contact = []string{"mailto:" + a.cfg.Email}
	}
	return a.client.NewAccount(ctx, account)
}

// place names the certificate that is replaced, which exempts the order from rate limits. An authority may object
// to that, as after an order that failed, and is then asked without it.
func (a *authority) place(ctx context.Context, account acme.Account, replaced *x509.Certificate) (acme.Order, error) {
	var order acme.Order
	for _, name := range Names(a.cfg.Name) {
		order.Identifiers = append(order.Identifiers, acme.Identifier{Type: "dns", Value: name})
	}
	directory, err := a.client.GetDirectory(ctx)
	if err != nil {
		return order, err
	}
	if replaced != nil && directory.RenewalInfo != "" {
		renewal := order
		renewal.Replaces, _ = acme.ARIUniqueIdentifier(replaced) // without one, it is an order like any other
		placed, err := a.client.NewOrder(ctx, account, renewal)
		if _, objects := errors.AsType[acme.Problem](err); !objects {
			return placed, err
		}
	}
	return a.client.NewOrder(ctx, account, order)
}

func (a *authority) collect(ctx context.Context, account acme.Account, order acme.Order) (issued, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return issued{}, err
	}
	keyDER, err := x509.MarshalPKCS8PrivateKey(key)
	if err != nil {
		return issued{}, err
	}
	request, err := x509.CreateCertificateRequest(rand.Reader, &x509.CertificateRequest{DNSNames: Names(a.cfg.Name)}, key)
	if err != nil {
		return issued{}, err
	}
	order, err = a.client.FinalizeOrder(ctx, account, order, request)
	if err != nil {
		return issued{}, err
	}
	chains, err := a.client.GetCertificateChain(ctx, account, order.Certificate)
	if err != nil {
		return issued{}, err
	}
	pair := exposure.KeyPair{Cert: string(chains[0].ChainPEM), Key: string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: keyDER}))}
	leaf, err := parseLeaf(pair.Cert, pair.Key)
	if err != nil {
		return issued{}, err
	}
	if !covers(leaf, a.cfg.Name) || !time.Now().Before(leaf.NotAfter) {
		return issued{}, exposure.Mistakef("it is for %v, until %s", leaf.DNSNames, leaf.NotAfter.UTC().Format(time.RFC3339)).
			Cure("check this host's clock, and that the authority issues wildcards")
	}
	return issued{pair, leaf}, nil
}
