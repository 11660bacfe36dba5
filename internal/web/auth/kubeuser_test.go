package auth

import (
	"errors"
	"fmt"
	"testing"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

func granting(rules string) string { return `{"tailscale.com/cap/kubernetes":[` + rules + `]}` }

func TestWhoAPeerIs(t *testing.T) {
	const (
		ann, node    = "ann@example.com", "ci.example.ts.net"
		dev, devOps  = `{"impersonate":{"groups":["dev"]}}`, `{"impersonate":{"groups":["ops","dev"]}}`
		old, enforce = `"https://tailscale.com/cap/kubernetes":[{"impersonate":{"groups":["old"]}}]`, `{"recorder":["tag:rec"],"enforceRecorder":true}`
	)
	for name, c := range map[string]struct {
		who     exposure.Identity
		want    string
		refusal error
	}{
		"a user":                  {who: exposure.Identity{Login: ann, Node: node}, want: "{ann@example.com []}"},
		"groups, each once":       {who: exposure.Identity{Login: ann, Caps: granting(dev + ",{}," + devOps)}, want: "{ann@example.com [dev ops]}"},
		"tags stand in":           {who: exposure.Identity{Node: node, Tags: "tag:a,tag:b", Caps: "{}"}, want: "{ci.example.ts.net [tag:a tag:b]}"},
		"groups replace tags":     {who: exposure.Identity{Node: node, Tags: "tag:a", Caps: granting(dev)}, want: "{ci.example.ts.net [dev]}"},
		"the old name":            {who: exposure.Identity{Login: ann, Caps: "{" + old + "}"}, want: "{ann@example.com [old]}"},
		"the new name wins":       {who: exposure.Identity{Login: ann, Caps: `{"tailscale.com/cap/kubernetes":[` + dev + "]," + old + "}"}, want: "{ann@example.com [dev]}"},
		"a VIP's and the node's":  {who: exposure.Identity{Login: ann, Caps: granting(dev), NodeCaps: granting(devOps)}, want: "{ann@example.com [dev ops]}"},
		"a recorder is welcome":   {who: exposure.Identity{Login: ann, Caps: granting(`{"recorder":["tag:rec"]}`)}, want: "{ann@example.com []}"},
		"a recorder is demanded":  {who: exposure.Identity{Login: ann, Caps: granting(dev + "," + enforce)}, refusal: ErrRecorder},
		"the same at the node":    {who: exposure.Identity{Login: ann, Caps: granting(dev), NodeCaps: granting(enforce)}, refusal: ErrRecorder},
		"behind a subnet router":  {refusal: ErrNoIdentity},
		"a node with no user":     {who: exposure.Identity{Node: node}, refusal: ErrNoIdentity},
		"a blank login":           {who: exposure.Identity{Login: " "}, refusal: ErrNoIdentity},
		"a line break in a login": {who: exposure.Identity{Login: "a\r\nImpersonate-Group: system:masters"}, refusal: ErrNoIdentity},
		"a service account":       {who: exposure.Identity{Login: "system:serviceaccount:proxy:proxy"}, refusal: ErrNoIdentity},
		"a group that is no list": {who: exposure.Identity{Node: node, Tags: "tag:a", Caps: granting(`{"impersonate":{"groups":"dev"}}`)}, refusal: ErrBadGrant},
		"a grant that is a text":  {who: exposure.Identity{Login: ann, NodeCaps: granting(`"dev"`)}, refusal: ErrBadGrant},
		"an empty group":          {who: exposure.Identity{Login: ann, Caps: granting(`{"impersonate":{"groups":[""]}}`)}, refusal: ErrBadGrant},
		"a line break in a group": {who: exposure.Identity{Login: ann, Caps: granting(`{"impersonate":{"groups":["a\nb: c"]}}`)}, refusal: ErrBadGrant},
	} {
		user, err := KubeUserOf(c.who)
		if !errors.Is(err, c.refusal) || err == nil && fmt.Sprint(user) != c.want {
			t.Errorf("%s: got %v, %v; want %s, %v", name, user, err, c.want, c.refusal)
		}
	}
}
