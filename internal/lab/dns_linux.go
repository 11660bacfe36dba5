package lab

import (
	"net/netip"
	"strings"
	"sync"
	"testing"

	"golang.org/x/net/dns/dnsmessage"
)

// DNS is a name server whose answers a test can change.
type DNS struct {
	addr netip.Addr

	mu    sync.Mutex
	names map[string][]netip.Addr
}

func (h *Host) serveDNS(t testing.TB, addr netip.Addr) *DNS {
	t.Helper()
	d := &DNS{addr: addr, names: map[string][]netip.Addr{}}
	h.ServeUDP(t, 53, d.answer)
	return d
}

// Set replaces the addresses of name. With none, the name does not exist.
func (d *DNS) Set(name string, addrs ...netip.Addr) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.names[name+"."] = addrs
}

func (d *DNS) answer(query []byte) []byte {
	var msg dnsmessage.Message
	if msg.Unpack(query) != nil || len(msg.Questions) != 1 {
		return nil
	}
	q := msg.Questions[0]
	d.mu.Lock()
	addrs := d.names[strings.ToLower(q.Name.String())]
	d.mu.Unlock()

	msg.Response, msg.Authoritative, msg.RecursionAvailable, msg.Additionals = true, true, true, nil
	if len(addrs) == 0 {
		msg.RCode = dnsmessage.RCodeNameError
	}
	header := dnsmessage.ResourceHeader{Name: q.Name, Class: dnsmessage.ClassINET}
	for _, addr := range addrs {
		switch {
		case addr.Is4() && q.Type == dnsmessage.TypeA:
			msg.Answers = append(msg.Answers, dnsmessage.Resource{Header: header, Body: &dnsmessage.AResource{A: addr.As4()}})
		case addr.Is6() && q.Type == dnsmessage.TypeAAAA:
			msg.Answers = append(msg.Answers, dnsmessage.Resource{Header: header, Body: &dnsmessage.AAAAResource{AAAA: addr.As16()}})
		}
	}
	reply, err := msg.Pack()
	if err != nil {
		return nil
	}
	return reply
}
