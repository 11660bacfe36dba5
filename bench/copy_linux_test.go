package bench

import (
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/bench/link"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

// The table has copyLines rows, each of copyLineSize bytes as text.
const copyLines, copyLineSize = 250_000, 200

var copyPath = link.Path{RoundTrip: 10 * ms, Loss: 0.01}

type copyRow struct {
	id, title string
	upload    bool
}

func (r copyRow) rowID() string { return r.id }

type copySample struct{ took time.Duration }

func copySeconds(s copySample) float64 { return s.took.Seconds() }

func (s copySample) String() string {
	return fmt.Sprintf("%s s  %s Mb/s", number(s.took.Seconds()), number(8*copyLines*copyLineSize/s.took.Seconds()/1e6))
}

// copyTest is a server with a table, and the text that a COPY of the table must give.
type copyTest struct {
	*postgres
	text string
}

// BenchmarkCopy moves a table out of and into a real PostgreSQL, with psql.
func BenchmarkCopy(b *testing.B) {
	test := new(copyTest)
	o := series[copyRow, copySample]{
		section: "copy", rounds: 3, contenders: []contender{ourKernel, ourUserspace},
		rows: []copyRow{
			{id: "copy-out", title: "`COPY` to the client"},
			{id: "copy-in", title: "`COPY` from the client", upload: true},
		},
		prepare: test.prepare, measure: test.measure,
	}.run(b)

	heading := fmt.Sprintf("Seconds for %d MB on %s", copyLines*copyLineSize/1_000_000, copyPath)
	t := newTable(append([]string{heading}, o.titles()...)...)
	var goals targets
	for _, r := range o.rows {
		cells := []string{r.title}
		for _, c := range o.contenders {
			cells = append(cells, withRange(o.column(r, c, copySeconds)))
		}
		t.add(cells...)
		slower := ratio(o.column(r, ourUserspace, copySeconds), o.column(r, ourKernel, copySeconds))
		goals.atMost(r.title+": time, to the kernel engine's", slower, 1.5, "x")
	}
	o.section.publish(b, t.String())
	goals.print()
}

func (t *copyTest) prepare(b *testing.B, r *rig) {
	t.postgres = startPostgres(b, r)
	var text strings.Builder
	for i := range copyLines {
		fmt.Fprintf(&text, "%d\t%x\n", 10_000_000+i, lab.Random((copyLineSize-len("10000000\t\n"))/2))
	}
	t.text = text.String()
	r.client.WriteFile(b, "/table", t.text)
	t.server.WriteFile(b, "/table", t.text)
	t.local(b, "CREATE UNLOGGED TABLE source (id int, body text); CREATE UNLOGGED TABLE sink (LIKE source); "+
		"COPY source FROM '/table' FREEZE")
}

func (t *copyTest) measure(b *testing.B, p *proxy, r copyRow) copySample {
	const copied = lab.StateDir + "/copied"
	command, holder := `\copy source TO `+copied, p.client.Container
	if r.upload {
		command, holder = `\copy sink FROM /table`, t.server
		t.local(b, "TRUNCATE sink")
	}
	undo := p.onPath(b, copyPath, p)
	wait := p.profile(b, r, runLength())
	took := t.psql(b, p.client.Container, p.addr, command)
	wait()
	undo()

	if r.upload {
		t.local(b, "COPY (SELECT * FROM sink ORDER BY id) TO '"+copied+"'")
	}
	got, err := os.ReadFile(holder.Path(copied))
	lab.Must(b, "read the copy", err)
	lab.Must(b, "remove the copy", os.Remove(holder.Path(copied)))
	if string(got) != t.text {
		b.Fatalf("%s through %s: the copy, of %d bytes, differs from the table, of %d", r.id, p.name, len(got), len(t.text))
	}
	return copySample{took}
}
