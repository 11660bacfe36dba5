package serve

import (
	"fmt"
	"net/http"
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

func TestAPausedServerBeginsNoRequestOfTheClusters(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	open := rule("", "/", startBackend(t, reporter("b")))
	open.Reach = exposure.Reach{Cluster: true}
	r.route(open)
	r.Pause(true)
	c := r.dial(viaCluster)
	answered := make(chan string)
	go func() {
		code, _ := c.get("web", "/", "")
		answered <- fmt.Sprint(code)
	}()
	select {
	case code := <-answered:
		t.Fatalf("it was answered with %s during the pause", code)
	case <-time.After(200 * time.Millisecond):
	}
	if work := r.Work(); len(work) > 0 {
		t.Errorf("a connection that waits counts as %v", work)
	}
	r.Pause(false)
	if code := <-answered; code != fmt.Sprint(http.StatusOK) {
		t.Errorf("after the pause it got %s", code)
	}
}
