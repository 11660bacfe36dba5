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
	return policy.AdmitsSource(from.addr.Addr())
}

// stillAdmits reports whether what x has shown would pass the checks that have replaced its own.
func (s *Server) stillAdmits(x *exchange, checks []*check) bool {
	for _, now := range checks {
		samePassword := func(passed *check) bool {
			return passed.Basic != nil && passed.Basic.Users[x.user] == now.Basic.Users[x.user]
		}
		sameService := func(passed *check) bool { return reflect.DeepEqual(passed.Forward, now.Forward) }
		if now.Basic != nil && !slices.ContainsFunc(x.checks, samePassword) {
			return false
		}
		if now.Forward != nil && !slices.ContainsFunc(x.checks, sameService) {
			return false
		}
	}
	return s.admitsCaller(x.caller, checks)
}
