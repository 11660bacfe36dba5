package egress

import (
	"fmt"
	"net"
	"net/netip"
	"slices"
	"testing"

	"golang.org/x/net/dns/dnsmessage"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

func question(t *testing.T, name string, kind dnsmessage.Type) Question {
	t.Helper()
	query := dnsmessage.Message{
		Header:    dnsmessage.Header{ID: 7},
		Questions: []dnsmessage.Question{{Name: dnsmessage.MustNewName(name), Type: kind, Class: dnsmessage.ClassINET}},
	}
	raw, err := query.Pack()
	must(t, err)
	q, _ := parseQuestion(raw)
	return q
}

// describe gives an answer's code, and its addresses or its name.
func describe(t *testing.T, raw []byte) string {
	t.Helper()
	var answer dnsmessage.Message
	must(t, answer.Unpack(raw))
	if answer.Truncated {
		return "truncated"
	}
	for _, record := range answer.Answers {
		if ptr, ok := record.Body.(*dnsmessage.PTRResource); ok {
			return ptr.PTR.String()
		}
	}
	return fmt.Sprint(answer.RCode, addrsIn(raw))
}

// answerWith is a resolver that has one address for every name.
func answerWith(addr netip.Addr) func(netip.AddrPort, []byte) []byte {
	return func(_ netip.AddrPort, query []byte) []byte {
		q, _ := parseQuestion(query)
		return q.replyWith([]netip.Addr{addr})
	}
}

func TestTheResolverAnswersAsTheTailnetSays(t *testing.T) {
	r := newRig(t)
	r.udp = answerWith(netip.MustParseAddr("10.1.0.1"))
	hosts, err := net.ListenUDP("udp", net.UDPAddrFromAddrPort(anyPort))
	must(t, err)
	defer hosts.Close()
	go func() {
		for from, query := range datagrams(hosts) {
			_, _ = hosts.WriteToUDPAddrPort(answerWith(netip.MustParseAddr("10.2.0.1"))(from, query), from)
		}
	}()
	answer := r.server.Resolver([]netip.AddrPort{addrOf(hosts.LocalAddr())})
	for _, c := range []struct {
		name string
		kind dnsmessage.Type
		want string
	}{
		{"DB.tail.test.", dnsmessage.TypeA, "RCodeSuccess [100.64.0.2]"},
		{"db.tail.test.", dnsmessage.TypeAAAA, "RCodeSuccess [fd7a:115c:a1e0::2]"},
		{"db.tail.test.", dnsmessage.TypeMX, "RCodeSuccess []"},
		{"2.0.64.100.in-addr.arpa.", dnsmessage.TypePTR, "db.tail.test."},
		{"gone.tail.test.", dnsmessage.TypeA, "RCodeNameError []"},
		{"wiki.corp.test.", dnsmessage.TypeA, "RCodeSuccess [10.1.0.1]"},
		{"other.test.", dnsmessage.TypeA, "RCodeSuccess [10.2.0.1]"},
		{"db.", dnsmessage.TypeA, "RCodeSuccess [10.2.0.1]"},
	} {
		t.Run(c.name, func(t *testing.T) { wantText(t, describe(t, answer(t.Context(), question(t, c.name, c.kind))), c.want) })
	}
	wantText(t, describe(t, r.server.Resolver(nil)(t.Context(), question(t, "other.test.", dnsmessage.TypeA))), "RCodeServerFailure []")
}

func TestATruncatedAnswerIsAskedForAgainOverTCP(t *testing.T) {
	r := newRig(t)
	r.udp = func(_ netip.AddrPort, query []byte) []byte {
		q, _ := parseQuestion(query)
		return q.reply(dnsmessage.RCodeSuccess, true)
	}
	r.onPeer(53, serve(t, func(conn *net.TCPConn) {
		query, _ := readMessage(conn)
		_ = writeMessage(conn, answerWith(db6)(anyPort, query))
	}))
	addrs, err := r.server.lookUp(t.Context(), exposure.Host{Name: "wiki.corp.test"})
	if err != nil || !slices.Equal(addrs, []netip.Addr{db6}) {
		t.Errorf("got %v, %v", addrs, err)
	}
}

func TestATargetsNameLeadsToItsSocket(t *testing.T) {
	r := newRig(t)
	target := forwardTo(exposure.TCP, netip.AddrPortFrom(db4, 443))
	conn := connect(t, "udp", r.apply(socketFor(exposure.EgressDNS, exposure.UDP), target))
	ask := func(name string) string {
		return describe(t, []byte(exchange(t, conn, string(question(t, name, dnsmessage.TypeA).raw))))
	}
	send(t, conn, "this is no question")
	wantText(t, ask("db.tail.test."), "RCodeSuccess [127.0.0.1]")
	wantText(t, ask("web.tail.test."), "RCodeNameError []")

	target.ClusterIPs = []netip.AddrPort{netip.MustParseAddrPort("10.96.0.7:443")}
	r.apply(socketFor(exposure.EgressDNS, exposure.UDP), target)
	wantText(t, ask("db."), "RCodeSuccess [10.96.0.7]")

	target.ClusterIPs = slices.Repeat(target.ClusterIPs, 40)
	r.apply(socketFor(exposure.EgressDNS, exposure.UDP), target)
	wantText(t, ask("db."), "truncated")
}

func TestQuestionsAreAnsweredOverTCP(t *testing.T) {
	conn := connect(t, "tcp", newRig(t).apply(socketFor(exposure.EgressDNS, exposure.TCP)))
	for range 2 {
		must(t, writeMessage(conn, question(t, "db.", dnsmessage.TypeA).raw))
		answer, err := readMessage(conn)
		must(t, err)
		wantText(t, describe(t, answer), "RCodeNameError []")
	}
}
