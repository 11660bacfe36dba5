package bench

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"net/http"
	"net/netip"
	"slices"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

type answerRow struct {
	id, title string
	size      int
	// clients keeps the link about half idle, and runs is the length as a multiple of -seconds.
	clients, runs int
}

func (r answerRow) rowID() string { return r.id }

var (
	answerRows = []answerRow{
		{id: "answer100k", title: "100 KB", size: 100_000, clients: 8, runs: 2},
		{id: "answer1m", title: "1 MB", size: 1_000_000, clients: 3, runs: 7},
	}
	answerBody = lab.Random(1_000_000)
)

type answerSample struct {
	// took has each answer's time in milliseconds, and load is their share of the link in percent.
	took []float64
	load float64
}

func (s answerSample) String() string {
	return fmt.Sprintf("p50 %s ms  p90 %s ms  p99 %s ms  (%d answers, %.0f%% of the link)", number(percentile(s.took, 50)),
		number(percentile(s.took, 90)), number(percentile(s.took, 99)), len(s.took), s.load)
}

// percentile is by nearest rank.
func percentile(values []float64, percent int) float64 {
	if len(values) == 0 {
		return math.NaN()
	}
	return slices.Sorted(slices.Values(values))[(len(values)*percent+99)/100-1]
}

// BenchmarkAnswers times HTTP answers on fresh connections, where the loss of a last packet weighs most.
// The kernel engine is the reference, since its --http listens on a kernel socket.
func BenchmarkAnswers(b *testing.B) {
	o := series[answerRow, answerSample]{
		section: "answers", rows: answerRows, rounds: 3, contenders: []contender{ourKernel, ourUserspace},
		prepare: serveAnswers, measure: measureAnswers,
	}.run(b)

	// One round has too few answers for a p99.
	pooled := func(r answerRow, c contender) (took []float64) {
		for _, s := range o.samples[cell{r.id, c}] {
			took = append(took, s.took...)
		}
		return took
	}
	t := newTable(append([]string{"p50 / p99 in ms on " + lossyPath.String()}, o.titles()...)...)
	var goals targets
	for _, r := range o.rows {
		cells := []string{r.title}
		for _, c := range o.contenders {
			took := pooled(r, c)
			cells = append(cells, fmt.Sprintf("%s / %s, of %d answers",
				number(percentile(took, 50)), number(percentile(took, 99)), len(took)))
		}
		t.add(cells...)
		for _, percent := range []int{50, 99} {
			ours, kernel := percentile(pooled(r, ourUserspace), percent), percentile(pooled(r, ourKernel), percent)
			goals.atMost(fmt.Sprintf("%s: p%d, to a kernel listener's", r.title, percent), ours/kernel, 1.25, "x")
		}
	}
	o.section.publish(b, t.String()+"\n"+goals.String())
}

func serveAnswers(b *testing.B, r *rig) {
	mux := http.NewServeMux()
	for _, row := range answerRows {
		mux.HandleFunc("/"+row.id, func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Content-Length", strconv.Itoa(row.size))
			_, _ = w.Write(answerBody[:row.size]) // the client reports it
		})
	}
	server, listener := &http.Server{Handler: mux}, r.backend.ListenTCP(b, rawWebPort)
	var serving sync.WaitGroup
	serving.Go(func() { _ = server.Serve(listener) }) // ends with Close
	b.Cleanup(func() {
		lab.Must(b, "stop the web server", server.Close())
		serving.Wait()
	})
}

func measureAnswers(b *testing.B, p *proxy, r answerRow) answerSample {
	length := time.Duration(r.runs) * runLength()
	undo := p.onPath(b, lossyPath, p)
	defer undo()
	wait := p.profile(b, r, length)
	defer wait()
	took, errs := make([][]float64, r.clients), make([]error, r.clients)
	began := time.Now()
	var clients sync.WaitGroup
	for i := range r.clients {
		clients.Go(func() {
			// Clients that start together would go through slow start together.
			time.Sleep(time.Duration(i) * 4 * lossyPath.RoundTrip / time.Duration(r.clients))
			buf := make([]byte, r.size)
			for errs[i] == nil && time.Since(began) < length {
				var one time.Duration
				one, errs[i] = p.fetchAnswer(b.Context(), r, buf)
				took[i] = append(took[i], one.Seconds()*1e3)
			}
		})
	}
	clients.Wait()
	lab.Must(b, "fetch an answer through "+p.name, errors.Join(errs...))
	all := slices.Concat(took...)
	megabits := float64(8*len(all)*r.size) / 1e6
	return answerSample{took: all, load: 100 * megabits / time.Since(began).Seconds() / lossyPath.Rate}
}

// fetchAnswer returns the time from the request to the last byte. That leaves out the handshake: 2% of
// them lose a packet and wait a second for the client's timer, which would be every proxy's p99.
func (p *proxy) fetchAnswer(ctx context.Context, r answerRow, buf []byte) (time.Duration, error) {
	conn, err := p.client.DialContext(ctx, "tcp", netip.AddrPortFrom(p.addr, httpPort).String())
	if err != nil {
		return 0, err
	}
	defer conn.Close()
	began := time.Now()
	_, err = fmt.Fprintf(conn, "GET /%s HTTP/1.1\r\nHost: %s\r\n\r\n", r.id, p.fqdn)
	err = errors.Join(err, conn.SetDeadline(began.Add(lab.Patience)))
	if err != nil {
		return 0, err
	}
	resp, err := http.ReadResponse(bufio.NewReader(conn), nil)
	if err != nil {
		return 0, err
	}
	defer resp.Body.Close()
	_, err = io.ReadFull(resp.Body, buf)
	took := time.Since(began)
	if err != nil || !bytes.Equal(buf, answerBody[:r.size]) {
		return 0, errors.Join(err, fmt.Errorf("the answer, %s, is not the file", resp.Status))
	}
	return took, nil
}
