package serve

import (
	"net/http"
	"reflect"
	"slices"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

var refusedPolicy = refusal{"policy", http.StatusForbidden, forbidden}

// policyStage holds the caller's address and identity to the rule's policy, and to those of the guards that it meets.
type policyStage struct{ passes }

func (policyStage) admit(x *exchange, _ *http.Request) refusal {
	if !x.server.admitsCaller(x.caller, x.checks) {
		return refusedPolicy
	}
	return admitted
}

// admitsCaller checks what needs no request. Only the tailnet gives a caller an identity.
func (s *Server) admitsCaller(from *caller, checks []*check) bool {
	return !slices.ContainsFunc(checks, func(c *check) bool { return !s.policyAdmits(from, c.Policy) })
}

func (s *Server) policyAdmits(from *caller, policy *exposure.Policy) bool {
	for _, audience := range policy.Audiences {
		if from.via != viaTailnet {
			return false
		}
		if who, known := s.opts.Identify(from.addr.Addr(), from.dialled.Addr(), audience.Caps); !known || !audience.Includes(who) {
			return false
		}
	}
	if policy.Deny != nil && from.via == viaTailnet {
		if who, known := s.opts.Identify(from.addr.Addr(), from.dialled.Addr(), nil); !known || policy.DeniesPeer(who) {
			return false
		}
	}
	return !policy.DeniesSource(from.addr.Addr()) && (policy.AnyOne || policy.AllowsSource(from.addr.Addr()))
}

// stillAdmits reports whether what x has shown would pass the checks that have replaced its own.
func (s *Server) stillAdmits(x *exchange, checks []*check) bool {
	for _, now := range checks {
		if now.Certificate != nil && now.judgeCertificate(now.authority.verify(x)) != admitted || !x.hasLoggedIn(now) {
			return false
		}
	}
	return s.admitsCaller(x.caller, checks)
}

// hasLoggedIn reports whether the logins that x has passed are enough for a check.
func (x *exchange) hasLoggedIn(c *check) bool {
	isSame := func(passed *exposure.ForwardAuth) bool { return reflect.DeepEqual(passed, c.Forward) }
	byPassword := c.Basic != nil && slices.Contains(x.passwords, c.Basic.Users[x.user])
	byService := slices.ContainsFunc(x.services, isSame)
	if c.AnyOne {
		return byPassword || byService || c.isExcused(x.caller)
	}
	return (c.Basic == nil || byPassword) && (c.Forward == nil || byService)
}
