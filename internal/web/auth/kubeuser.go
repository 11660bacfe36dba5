package auth

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	"golang.org/x/net/http/httpguts"
	"tailscale.com/kube/kubetypes"
	"tailscale.com/tailcfg"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

const (
	capability = string(tailcfg.PeerCapabilityKubernetes)
	// oldCapability counts only for a peer that has no grant of the other.
	oldCapability = "https://" + capability
	// reservedPrefix starts the names of service accounts, the proxy's own among them.
	reservedPrefix = "system:"
)

// KubeCapabilities returns those that an Identity must have been asked for.
func KubeCapabilities() []string { return []string{capability, oldCapability} }

// The reasons for which a peer is nobody to the API server.
var (
	ErrNoIdentity = errors.New("the caller has no identity on the tailnet that Kubernetes can take")
	ErrBadGrant   = errors.New("a grant of " + capability + " cannot be read")
	ErrRecorder   = errors.New("a grant of " + capability + " has enforceRecorder")
)

// KubeUser is whom a request is made as. Its Name is never empty, and each text fits in a header.
type KubeUser struct {
	Name   string
	Groups []string
}

// KubeUserOf returns the KubeUser for a peer, or an error that wraps one of the three above.
func KubeUserOf(who exposure.Identity) (KubeUser, error) {
	user := KubeUser{Name: who.Login}
	if who.Tags != "" {
		user.Name = who.Node
	}
	if !isName(user.Name) || strings.HasPrefix(user.Name, reservedPrefix) {
		return KubeUser{}, ErrNoIdentity
	}
	atAddress, addressErr := grantsIn(who.Caps)
	atNode, nodeErr := grantsIn(who.NodeCaps)
	if err := cmp.Or(addressErr, nodeErr); err != nil {
		return KubeUser{}, fmt.Errorf("%w: %w", ErrBadGrant, err)
	}
	for _, grant := range slices.Concat(atAddress, atNode) {
		if grant.EnforceRecorder {
			return KubeUser{}, ErrRecorder
		}
		if grant.Impersonate == nil {
			continue
		}
		for _, group := range grant.Impersonate.Groups {
			if !isName(group) {
				return KubeUser{}, fmt.Errorf("%w: %.100q is not the name of a group", ErrBadGrant, group)
			}
			if !slices.Contains(user.Groups, group) {
				user.Groups = append(user.Groups, group)
			}
		}
	}
	if who.Tags != "" && len(user.Groups) == 0 {
		user.Groups = strings.Split(who.Tags, ",")
	}
	return user, nil
}

// isName is false of a text that would reach the API server as another, or as none.
func isName(text string) bool {
	return text != "" && text == strings.TrimSpace(text) && httpguts.ValidHeaderFieldValue(text)
}

func grantsIn(caps string) ([]kubetypes.KubernetesCapRule, error) {
	var byName map[string][]kubetypes.KubernetesCapRule
	if err := json.Unmarshal([]byte(cmp.Or(caps, "{}")), &byName); err != nil {
		return nil, err
	}
	if grants := byName[capability]; len(grants) > 0 {
		return grants, nil
	}
	return byName[oldCapability], nil
}
