package bench

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/internal/retry"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

const reloadEvery = 100 * ms

type reloadRow struct {
	id, title string
	// pause is that of each connection between its requests.
	pause time.Duration
}

func (r reloadRow) rowID() string { return r.id }

// startReloadingNginx returns the master of a backend whose worker is replaced at each SIGHUP.
func (r *rig) startReloadingNginx(b *testing.B) *lab.Process {
	config := fmt.Sprintf(backendConfig, fmt.Sprintf("listen %d backlog=4096;", reloadingPort))
	r.backend.WriteFile(b, "/reloading.conf", strings.Replace(config, "nginx.pid", "reloading.pid", 1))
	master := r.backend.Shell(b, "exec /usr/sbin/nginx -e stderr -c /reloading.conf")
	lab.WaitFor(b, "nginx to listen", func() error {
		_, _, err := r.backend.Get(b.Context(), fmt.Sprintf("http://%s:%d/ok", r.backend.IPv4, reloadingPort))
		return err
	})
	b.Cleanup(func() {
		master.Signal(b, syscall.SIGTERM) // SIGKILL would leave its worker
		master.Wait(b)
	})
	return master
}

// BenchmarkReload counts the POSTs that fail while their backend keeps reloading, and so closes its idle connections.
func BenchmarkReload(b *testing.B) {
	var master *lab.Process
	o := series[reloadRow, sample]{
		section: "reload", contenders: []contender{stockNginx, ourUserspace}, rounds: 3,
		rows: []reloadRow{{"reload200", "200 a second", 160 * ms}, {"reload800", "800 a second", 40 * ms}, {"reloadall", "As many as it can", 0}},
		prepare: func(b *testing.B, r *rig) {
			r.prepareWeb(b)
			master = r.startReloadingNginx(b)
		},
		measure: func(b *testing.B, p *proxy, r reloadRow) sample {
			ctx, stop := context.WithCancel(b.Context())
			var reloads sync.WaitGroup
			defer reloads.Wait()
			defer stop()
			reloads.Go(func() {
				for retry.Sleep(ctx, reloadEvery, nil) {
					master.Signal(b, syscall.SIGHUP)
				}
			})
			return wrk{arguments: fmt.Sprintf("http://PROXY:%d/post", reloadingPort), body: 1000, pause: r.pause}.run(p, b)
		},
	}.run(b)
	out := newTable(append([]string{"POSTs that fail, in all rounds"}, o.titles()...)...)
	for _, r := range o.rows {
		cells := []string{r.title}
		for _, c := range o.contenders {
			var failed, sent int
			for _, s := range o.samples[cell{r.id, c}] {
				failed += s.Errors
				sent += int(s.Done)
			}
			cells = append(cells, fmt.Sprintf("%d of %d", failed, sent))
		}
		out.add(cells...)
	}
	o.section.publish(b, out.String())
}
