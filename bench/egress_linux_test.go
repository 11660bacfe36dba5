package bench

import (
	"errors"
	"io"
	"net"
	"net/netip"
	"slices"
	"testing"

	"github.com/tsappliance/tsappliance/bench/link"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

// egressPort leads from each proxy's pod to the same port of the client, which is the server here.
const egressPort = 9000

type egressRow struct {
	pathRow
	toPeer bool
}

func (r egressRow) title() string {
	path := "A clean link"
	if r.path != (link.Path{}) {
		path = r.path.String()
	}
	if r.toPeer {
		return path + ", to the peer"
	}
	return path + ", from the peer"
}

func egressRows() (rows []egressRow) {
	for _, r := range append([]pathRow{{id: "clean"}}, realPaths...) {
		if r.id == "clean" || r.path == lossyPath || r.path.RoundTrip > 100*ms {
			rows = append(rows, egressRow{pathRow{r.id + "-out", r.path}, true}, egressRow{pathRow{r.id + "-in", r.path}, false})
		}
	}
	return rows
}

// callPeer returns both ends of a connection from the backend's host, through the proxy, to the client.
func (p *proxy) callPeer(b *testing.B) (caller, server *net.TCPConn) {
	caller = p.backend.Dial(b, "tcp", netip.AddrPortFrom(p.pod.IPv4, egressPort)).(*net.TCPConn)
	if p.stock && !p.kernel {
		greeting := []byte{5, 1, 0}
		connect := slices.Concat([]byte{5, 1, 0, 1}, p.client.Node4.AsSlice(), []byte{egressPort >> 8, egressPort & 0xff})
		for _, step := range []struct {
			request []byte
			replied int
		}{{greeting, 2}, {connect, 10}} {
			_, err := caller.Write(step.request)
			_, readErr := io.ReadFull(caller, make([]byte, step.replied))
			lab.Must(b, "ask the SOCKS5 proxy", errors.Join(err, readErr))
		}
	}
	return caller, lab.Accept(b, p.egress)
}

func measureEgress(b *testing.B, p *proxy, r egressRow) pathSample {
	length := runLength()
	if r.path != (link.Path{}) {
		length *= 2
		undo := p.onPath(b, r.path, p)
		defer undo()
	}
	receiver, sender := p.callPeer(b)
	if r.toPeer {
		receiver, sender = sender, receiver
	}
	go source(sender)
	wait := p.profile(b, r, length)
	defer wait()
	before := p.cpuTime(b)
	read, err := p.download(receiver, length)
	lab.Must(b, "send through "+p.name, errors.Join(err, sender.SetLinger(0), sender.Close()))
	return pathSample{rate: read.rate(), cpu: 100 * (p.cpuTime(b) - before).Seconds() / length.Seconds()}
}

// BenchmarkEgress compares --egress with stock's SOCKS5 proxy, and with the kernel NAT of the operator's egress pods.
func BenchmarkEgress(b *testing.B) {
	socks := stockUserspace
	socks.title = "Stock SOCKS5"
	o := series[egressRow, pathSample]{
		section: "egress", rows: egressRows(), contenders: []contender{socks, stockKernel, ourUserspace}, rounds: 3, measure: measureEgress,
		prepare: func(b *testing.B, r *rig) { r.egress = r.client.ListenTCP(b, egressPort) },
	}.run(b)
	out := newTable(append([]string{"Mb/s"}, o.titles()...)...)
	var goals targets
	for _, r := range o.rows {
		cells := []string{r.title()}
		for _, c := range o.contenders {
			cells = append(cells, withRange(o.column(r, c, pathRate)))
		}
		out.add(cells...)
		ours := o.column(r, ourUserspace, pathRate)
		if r.path == (link.Path{}) {
			goals.atLeast(r.title()+": to stock SOCKS5's", ratio(ours, o.column(r, socks, pathRate)), 1.5, "x")
		} else {
			goals.atLeast(r.title()+": to stock kernel's", ratio(ours, o.column(r, stockKernel, pathRate)), leastRatio, "x")
		}
	}
	o.section.publish(b, out.String())
	goals.print()
}
