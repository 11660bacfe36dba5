package egress

import (
	"context"
	"encoding/binary"
	"io"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/net/dns/dnsmessage"

	"github.com/tsappliance/tsappliance/internal/contain"
	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/flow/backend"
)

const (
	// maxQuestions bounds those that wait for an answer, on each socket.
	maxQuestions = 512
	// An answer in a datagram is at most plainSize, or mostSize if the question says that it can take more.
	plainSize, mostSize = 512, 1232
	dnsIdleTimeout      = 10 * time.Second
)

// Answerer answers one question.
type Answerer func(ctx context.Context, question Question) []byte

// Question is a DNS query.
type Question struct {
	raw     []byte
	message dnsmessage.Message
	// name is in lower case, with no final dot.
	name string
	kind dnsmessage.Type
}

func parseQuestion(raw []byte) (q Question, ok bool) {
	if q.message.Unpack(raw) != nil || q.message.Response || len(q.message.Questions) != 1 {
		return q, false
	}
	asked := q.message.Questions[0]
	q.raw, q.name, q.kind = raw, strings.TrimSuffix(strings.ToLower(asked.Name.String()), "."), asked.Type
	return q, true
}

func (q Question) reply(code dnsmessage.RCode, truncated bool, records ...dnsmessage.ResourceBody) []byte {
	const ttl = 5
	answer := dnsmessage.Message{Questions: q.message.Questions, Header: dnsmessage.Header{
		ID: q.message.ID, Response: true, Authoritative: true, Truncated: truncated, RCode: code,
		RecursionDesired: q.message.RecursionDesired, RecursionAvailable: true,
	}}
	for _, record := range records {
		head := dnsmessage.ResourceHeader{Name: q.message.Questions[0].Name, Class: dnsmessage.ClassINET, TTL: ttl}
		answer.Answers = append(answer.Answers, dnsmessage.Resource{Header: head, Body: record})
	}
	packed, _ := answer.Pack() // its names have been unpacked
	return packed
}

// replyWith gives those of addrs that were asked for. With none at all, the name does not exist.
func (q Question) replyWith(addrs []netip.Addr) []byte {
	if len(addrs) == 0 {
		return q.reply(dnsmessage.RCodeNameError, false)
	}
	var records []dnsmessage.ResourceBody
	for _, addr := range addrs {
		if addr.Is4() && q.kind == dnsmessage.TypeA {
			records = append(records, &dnsmessage.AResource{A: addr.As4()})
		} else if addr.Is6() && q.kind == dnsmessage.TypeAAAA {
			records = append(records, &dnsmessage.AAAAResource{AAAA: addr.As16()})
		}
	}
	return q.reply(dnsmessage.RCodeSuccess, false, records...)
}

func (q Question) datagramSize() int {
	for _, record := range q.message.Additionals {
		if record.Header.Type == dnsmessage.TypeOPT {
			return min(max(int(record.Header.Class), plainSize), mostSize)
		}
	}
	return plainSize
}

// ServeDNSDatagrams answers until socket closes.
func ServeDNSDatagrams(ctx context.Context, socket *net.UDPConn, answer Answerer) {
	var answering sync.WaitGroup
	defer answering.Wait()
	slots := make(chan struct{}, maxQuestions)
	for from, datagram := range datagrams(socket) {
		if len(slots) == cap(slots) {
			continue
		}
		raw := slices.Clone(datagram[:min(len(datagram), mostSize)])
		slots <- struct{}{}
		answering.Go(func() {
			defer func() { <-slots }()
			defer contain.Connection(nil)
			q, ok := parseQuestion(raw)
			if !ok {
				return
			}
			reply := answer(ctx, q)
			if len(reply) > q.datagramSize() {
				reply = q.reply(dnsmessage.RCodeSuccess, true)
			}
			_, _ = socket.WriteToUDPAddrPort(reply, from) // the caller asks again
		})
	}
}

// ServeDNSStreams answers until ln closes.
func ServeDNSStreams(ctx context.Context, ln *net.TCPListener, answer Answerer) {
	var answering sync.WaitGroup
	defer answering.Wait()
	slots := make(chan struct{}, maxQuestions)
	for conn := range backend.Accepted(ln) {
		if len(slots) == cap(slots) {
			reset(conn)
			continue
		}
		slots <- struct{}{}
		answering.Go(func() {
			defer func() { <-slots }()
			defer conn.Close()
			defer contain.Connection(nil)
			defer context.AfterFunc(ctx, func() { reset(conn) })()
			for answerOne(ctx, conn, answer) {
			}
		})
	}
}

func answerOne(ctx context.Context, conn net.Conn, answer Answerer) (more bool) {
	_ = conn.SetDeadline(time.Now().Add(dnsIdleTimeout)) // a closed connection shows in the read
	raw, err := readMessage(conn)
	q, ok := parseQuestion(raw)
	return err == nil && ok && writeMessage(conn, answer(ctx, q)) == nil
}

func readMessage(r io.Reader) ([]byte, error) {
	var size uint16
	if err := binary.Read(r, binary.BigEndian, &size); err != nil {
		return nil, err
	}
	return readBytes(r, int(size))
}

func writeMessage(w io.Writer, message []byte) error {
	_, err := w.Write(append(binary.BigEndian.AppendUint16(nil, uint16(len(message))), message...))
	return err
}

// answerForTargets gives, for the name of a target, the address at which the host's neighbours reach it.
func (s *Server) answerForTargets(_ context.Context, q Question) []byte {
	short, _ := strings.CutSuffix(q.name, "."+s.opts.Tailnet.DNS().Domain)
	const httpsPort = 443 // for which the name matters
	var addrs []netip.Addr
	for _, e := range s.plan.Load().Outbound.Sockets {
		if name := e.Target.Host.Name; name != "" && (name == q.name || name == short) && (addrs == nil || e.Target.Port == httpsPort) {
			addrs = s.addrsLeadingTo(e.Egress)
		}
	}
	return q.replyWith(addrs)
}

func (s *Server) addrsLeadingTo(e exposure.Egress) (addrs []netip.Addr) {
	for _, clusterIP := range e.ClusterIPs {
		addrs = append(addrs, clusterIP.Addr())
	}
	switch {
	case len(addrs) > 0:
		return addrs
	case !e.Socket.IsWildcard():
		return []netip.Addr{e.Socket.Addr.Addr()}
	case s.opts.PodAddr.IsValid():
		return []netip.Addr{s.opts.PodAddr}
	}
	return []netip.Addr{netip.AddrFrom4([4]byte{127, 0, 0, 1})}
}
