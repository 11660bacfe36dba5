package lab

import (
	"encoding/binary"
	"io"
	"net"
	"net/netip"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"golang.org/x/net/dns/dnsmessage"
	"tailscale.com/tailcfg"
)

// DNS is a name server whose answers a test can change.
type DNS struct {
	// Silent, while it is set, makes the server answer nothing.
	Silent atomic.Bool
	// Failure, unless it is 0, is the response code with which the server answers everything.
	Failure atomic.Uint32

	addr netip.Addr

	mu    sync.Mutex
	names map[string][]netip.Addr
	texts map[string][]string
}

// ServeDNS starts a name server with no records at one of the host's addresses.
func (h *Host) ServeDNS(t testing.TB, addr netip.Addr) *DNS {
	t.Helper()
	d := &DNS{addr: addr, names: map[string][]netip.Addr{}, texts: map[string][]string{}}
	h.ServeUDP(t, 53, d.answer)
	h.ServeTCP(t, netip.AddrPortFrom(addr, 53), d.answerStream)
	return d
}

// Set replaces the addresses of name. With none, the name does not exist.
func (d *DNS) Set(name string, addrs ...netip.Addr) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.names[name+"."] = addrs
}

// Publish adds the TXT record that a node has asked control for.
func (d *DNS) Publish(req *tailcfg.SetDNSRequest) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.texts[req.Name+"."] = append(d.texts[req.Name+"."], req.Value)
	return nil
}

// answerStream answers one query over TCP, which is how pebble asks.
func (d *DNS) answerStream(conn net.Conn) {
	var size [2]byte
	if _, err := io.ReadFull(conn, size[:]); err != nil {
		return
	}
	query := make([]byte, binary.BigEndian.Uint16(size[:]))
	if _, err := io.ReadFull(conn, query); err != nil {
		return
	}
	reply := d.answer(query)
	_, _ = conn.Write(append(binary.BigEndian.AppendUint16(nil, uint16(len(reply))), reply...)) // the sender notices the loss
}

func (d *DNS) answer(query []byte) []byte {
	var msg dnsmessage.Message
	if d.Silent.Load() || msg.Unpack(query) != nil || len(msg.Questions) != 1 {
		return nil
	}
	q := msg.Questions[0]
	name := strings.ToLower(q.Name.String())
	d.mu.Lock()
	addrs, texts := d.names[name], d.texts[name]
	d.mu.Unlock()

	msg.Response, msg.Authoritative, msg.RecursionAvailable, msg.Additionals = true, true, true, nil
	if len(addrs)+len(texts) == 0 {
		msg.RCode = dnsmessage.RCodeNameError
	}
	if code := d.Failure.Load(); code != 0 {
		msg.RCode, addrs, texts = dnsmessage.RCode(code), nil, nil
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
	for _, text := range texts {
		if q.Type == dnsmessage.TypeTXT {
			msg.Answers = append(msg.Answers, dnsmessage.Resource{Header: header, Body: &dnsmessage.TXTResource{TXT: []string{text}}})
		}
	}
	reply, err := msg.Pack()
	if err != nil {
		return nil
	}
	return reply
}
