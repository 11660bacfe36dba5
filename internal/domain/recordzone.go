package domain

import (
	"context"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/tsappliance/tsappliance/internal/domain/dnszone"
)

const (
	// markPrefix leads from a name to the TXT record that says whose it is.
	markPrefix = "_tsappliance."
	// zoneTrust is how long a name is taken to be as it was left.
	zoneTrust = time.Hour
)

// recordZone keeps records through a provider.
type recordZone struct {
	editor dnszone.Editor
	domain string
	// written has the addresses of the names that have been found or made right since readAt.
	written map[string][]netip.Addr
	readAt  time.Time
}

func (z *recordZone) apply(ctx context.Context, owner string, names map[string][]netip.Addr) (taken []string, err error) {
	if time.Since(z.readAt) > zoneTrust {
		z.written, z.readAt = map[string][]netip.Addr{}, time.Now()
	}
	var stale, asked []string
	for _, name := range slices.Sorted(maps.Keys(names)) {
		if names[name] == nil || !slices.Equal(z.written[name], names[name]) {
			stale, asked = append(stale, name), append(asked, name, markPrefix+name)
		}
	}
	if len(stale) == 0 {
		return nil, nil
	}
	found, err := z.editor.Read(ctx, z.domain, asked)
	if err != nil {
		return nil, fmt.Errorf("read the records: %w", err)
	}
	var firstErr error // one name that the provider refuses must not hold back the others
	for _, name := range stale {
		delete(z.written, name)
		add, remove, isOurs := zoneEdits(name, owner, names[name], found)
		if !isOurs && names[name] != nil {
			taken = append(taken, name)
		}
		err := z.edit(ctx, add, remove)
		if err != nil && firstErr == nil {
			firstErr = fmt.Errorf("write the records of %s: %w", name, err)
		}
		if err == nil && isOurs && names[name] != nil {
			z.written[name] = names[name]
		}
	}
	return taken, firstErr
}

// zoneEdits returns none for a name that is another's. The mark is added first and removed last, so that no address lacks one.
func zoneEdits(name, owner string, addrs []netip.Addr, found []dnszone.Record) (add, remove []dnszone.Record, isOurs bool) {
	mark := dnszone.Record{Name: markPrefix + name, Type: dnszone.TXT, Value: "owner=" + owner}
	isMarked := slices.Contains(found, mark)
	var have, want []dnszone.Record
	for _, r := range found {
		isAddress := r.Name == name && (r.Type == dnszone.A || r.Type == dnszone.AAAA)
		isAnothers := r.Name == name && r.Type == dnszone.CNAME && addrs != nil || r.Name == mark.Name && r != mark && !isMarked
		if isAnothers || isAddress && !isMarked {
			return nil, nil, false
		}
		if isAddress {
			have = append(have, r)
		}
	}
	if isMarked {
		have = append(have, mark)
	}
	if addrs != nil {
		want = append(want, mark)
	}
	for _, addr := range addrs {
		want = append(want, addressRecord(name, addr))
	}
	return without(want, have), without(have, want), true
}

func without(records, others []dnszone.Record) []dnszone.Record {
	return slices.DeleteFunc(slices.Clone(records), func(r dnszone.Record) bool { return slices.Contains(others, r) })
}

// edit adds first, so that a name which moves is never missing.
func (z *recordZone) edit(ctx context.Context, add, remove []dnszone.Record) error {
	for _, record := range add {
		if err := z.editor.Add(ctx, record); err != nil {
			return err
		}
	}
	for _, record := range remove {
		if err := z.editor.Remove(ctx, record); err != nil {
			return err
		}
	}
	return nil
}
