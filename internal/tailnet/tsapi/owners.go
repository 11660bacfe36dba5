package tsapi

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"

	api "tailscale.com/client/tailscale/v2"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// These are the operator's, so that it and we can share a Service.
const (
	annotationOwners = "tailscale.com/owner-references"
	anyPort          = "do-not-validate"
)

const comment = "Managed by tsappliance. Changes made here are undone."

type owners struct {
	// Refs are kept as they were written, whatever fields they have.
	Refs []json.RawMessage `json:"ownerRefs"`
}

type ownerRef struct {
	OperatorID string          `json:"operatorID"`
	Resource   json.RawMessage `json:"resource,omitempty"`
}

// ownersOf returns where id is among a Service's owners, or -1. open says that the
// Service was made to be shared.
func ownersOf(s *api.Service, id string) (o owners, index int, open bool) {
	if json.Unmarshal([]byte(s.Annotations[annotationOwners]), &o) != nil {
		return owners{}, -1, false
	}
	index, open = -1, len(o.Refs) > 0
	for i, text := range o.Refs {
		var ref ownerRef
		if json.Unmarshal(text, &ref) != nil || i == 0 && ref.Resource != nil && string(ref.Resource) != "null" {
			open = false
		}
		if ref.OperatorID == id {
			index = i
		}
	}
	return o, index, open
}

func withOwners(s api.Service, o owners) *api.Service {
	text, _ := json.Marshal(o) // each part has been read as JSON
	annotations := map[string]string{}
	maps.Copy(annotations, s.Annotations)
	annotations[annotationOwners] = string(text)
	s.Annotations = annotations
	return &s
}

// Learnt is what the API has said of the wanted Services, as far as is known.
type Learnt struct {
	// Owned says whether each is the group's.
	Owned map[exposure.ServiceName]bool
	// Tags has those that each really has.
	Tags map[exposure.ServiceName][]string
}

// step is what to do about one Service. The zero value is nothing.
type step struct {
	put    *api.Service
	delete bool
	// owned says whether the group is an owner once that is done.
	owned bool
	// tags are then the Service's, if it is owned.
	tags []string
	// unlisted holds the ports that the group serves, and may not add to a shared Service.
	unlisted []string
}

func (s step) writes() bool { return s.put != nil || s.delete }

// decide compares a Service as it is with what the group id wants. Either may be nil.
func decide(have *api.Service, want *exposure.Service, id string) step {
	if have == nil {
		if want == nil || want.Refused {
			return step{}
		}
		have = &api.Service{Name: string(want.Name), Comment: comment, Tags: []string{exposure.DefaultTag}}
		return join(have, want, owners{}, -1, id)
	}
	o, index, open := ownersOf(have, id)
	switch {
	case want == nil && index < 0:
		return step{}
	case want == nil && len(o.Refs) == 1:
		return step{delete: true}
	case want == nil:
		return step{put: withOwners(*have, owners{slices.Delete(o.Refs, index, index+1)})}
	case want.Refused || !open:
		return step{owned: index >= 0, tags: have.Tags}
	case index != 0 && len(want.Tags) > 0 && !slices.Equal(asSet(have.Tags), asSet(want.Tags)):
		return step{} // it would be served under other access rules than it asks for
	}
	return join(have, want, o, index, id)
}

// join leaves the ports of a Service with several owners as they are. Control sends nothing to a
// host that lacks one of them, so one more could put another owner's hosts out of service. Ours
// offer every port, and so meet any list.
func join(have *api.Service, want *exposure.Service, o owners, index int, id string) step {
	next := have
	if index < 0 {
		ref, _ := json.Marshal(ownerRef{OperatorID: id}) // a string always encodes
		o.Refs = append(o.Refs, ref)
		next = withOwners(*have, o)
	}
	ports := []string{anyPort}
	if len(want.Ports) > 0 {
		ports = nil
	}
	for _, port := range want.Ports {
		ports = append(ports, fmt.Sprint("tcp:", port))
	}
	var unlisted []string
	if len(o.Refs) > 1 {
		if !slices.Contains(have.Ports, anyPort) {
			unlisted = slices.DeleteFunc(ports, func(port string) bool { return port == anyPort || slices.Contains(have.Ports, port) })
		}
		ports = have.Ports
	}
	tags := want.Tags
	if len(tags) == 0 {
		tags = have.Tags
	}
	if next == have && slices.Equal(asSet(ports), asSet(have.Ports)) && slices.Equal(asSet(tags), asSet(have.Tags)) {
		return step{owned: true, tags: tags, unlisted: unlisted}
	}
	put := *next
	put.Ports, put.Tags = ports, tags
	return step{put: &put, owned: true, tags: tags, unlisted: unlisted}
}

func asSet(list []string) []string { return slices.Compact(slices.Sorted(slices.Values(list))) }
