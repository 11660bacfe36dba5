package bench

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/netip"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/bench/link"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

// history is what the proxy has seen of the client before an answer.
type history struct {
	title string
	// before is the path on which the client has just downloaded warmUp bytes, and path that of the answer.
	before, path link.Path
}

const warmUp = 2_000_000

var (
	servedBefore = history{"Served before", firstPath, firstPath}
	withLoss     = history{"With 1% loss", lossyPath, lossyPath}
	// What is known of a path with another round trip is dropped, which leaves as little as of a new peer.
	neverSeen = history{"On a path never seen", link.Path{RoundTrip: 4 * ms}, firstPath}
	slowed    = history{"The path has slowed to 5 Mb/s", firstPath, link.Path{Rate: 5, RoundTrip: 40 * ms, Queue: 40 * ms}}
)

type answerRow struct {
	id      string
	history history
	size    int
	// least is the target, in times as fast as stock's kernel DNAT, or 0.
	least float64
}

func (r answerRow) rowID() string { return r.id }

var (
	answerRows = []answerRow{
		{"answer30k", servedBefore, 30_000, 2}, {"answer50k", servedBefore, 50_000, 2}, {"answer100k", servedBefore, 100_000, 1.8},
		{"answer300k", servedBefore, 300_000, 1.5}, {"answer1m", servedBefore, 1_000_000, 1.2},
		{"lossy100k", withLoss, 100_000, 1}, {"unseen100k", neverSeen, 100_000, 1},
		{"slowed30k", slowed, 30_000, 0.8}, {"slowed100k", slowed, 100_000, 0.8},
	}
	answerBody = lab.Random(warmUp)
)

// milliseconds is the median of a run's times.
type milliseconds float64

func (m milliseconds) String() string { return number(float64(m)) + " ms" }

func inMilliseconds(m milliseconds) float64 { return float64(m) }

// BenchmarkAnswers times one answer on a new connection through a forwarded port.
func BenchmarkAnswers(b *testing.B) {
	o := series[answerRow, milliseconds]{
		section: "answers", rows: answerRows, rounds: 3, contenders: []contender{stockKernel, stockTuned, ourUserspace},
		prepare: func(b *testing.B, r *rig) { r.serveHTTP(b, rawWebPort, http.HandlerFunc(answerWithSize)) },
		measure: measureAnswers,
	}.run(b)
	out := newTable(slices.Concat([]string{"Milliseconds to the last byte"}, o.titles(), []string{"Times as fast as the first"})...)
	var goals targets
	for _, r := range o.rows {
		cells := []string{fmt.Sprintf("%s: %d KB", r.history.title, r.size/1000)}
		for _, c := range o.contenders {
			cells = append(cells, withRange(o.column(r, c, inMilliseconds)))
		}
		lead := ratio(o.column(r, stockKernel, inMilliseconds), o.column(r, ourUserspace, inMilliseconds))
		out.add(append(cells, bold(lead))...)
		goals.atLeast(cells[0], lead, r.least, "x")
	}
	o.section.publish(b, out.String())
	goals.print()
}

func answerWithSize(w http.ResponseWriter, r *http.Request) {
	size, _ := strconv.Atoi(r.URL.Query().Get("size")) // the client reports a wrong answer
	w.Header().Set("Content-Length", strconv.Itoa(size))
	_, _ = w.Write(answerBody[:size])
}

func measureAnswers(b *testing.B, p *proxy, r answerRow) milliseconds {
	undo := p.onPath(b, r.history.before, p)
	defer undo()
	changes, count := r.history.before != r.history.path, 5
	if changes {
		count = 3
	}
	var took []float64
	for i := range count {
		if changes || i == 0 {
			p.wire.setDirect(r.history.before)
			p.fetchAnswer(b, warmUp)
		}
		time.Sleep(2 * r.history.path.RoundTrip) // for the last packets to arrive
		p.wire.setDirect(r.history.path)
		took = append(took, p.fetchAnswer(b, r.size).Seconds()*1e3)
		time.Sleep(2 * r.history.path.RoundTrip)
	}
	return milliseconds(median(took))
}

// fetchAnswer returns the time from the end of the handshake to the last byte.
func (p *proxy) fetchAnswer(b *testing.B, size int) time.Duration {
	conn := p.client.Dial(b, "tcp", netip.AddrPortFrom(p.addr, rawWebPort))
	defer conn.Close()
	got := make([]byte, size)
	began := time.Now()
	_, err := fmt.Fprintf(conn, "GET /?size=%d HTTP/1.1\r\nHost: %s\r\n\r\n", size, p.fqdn)
	lab.Must(b, "ask through "+p.name, errors.Join(err, conn.SetDeadline(began.Add(lab.Patience))))
	resp, err := http.ReadResponse(bufio.NewReader(conn), nil)
	lab.Must(b, "read an answer through "+p.name, err)
	defer resp.Body.Close()
	_, err = io.ReadFull(resp.Body, got)
	took := time.Since(began)
	if err != nil || !bytes.Equal(got, answerBody[:size]) {
		b.Fatalf("%s: the answer, %s, is not the file: %v", p.name, resp.Status, err)
	}
	return took
}
