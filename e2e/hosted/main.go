// Hosted tries the built product against a real tailnet, whose OAuth client its variables name.
// Its argument is the product's path. It removes what it made, also after a failure or a Ctrl-C.
package main

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"
)

const usage = `This test adds devices and a Service to a real tailnet, and publishes one page with Funnel.
Set HOSTED_CLIENT_ID, HOSTED_CLIENT_SECRET and HOSTED_TAG; docs/untried.md says what they need.`

// settings are the argument and the variables.
type settings struct {
	product                     string
	clientID, clientSecret, tag string
	// controlURL also serves the API, and resolver is the DNS server for Funnel. Either may be empty.
	controlURL, resolver string
}

func main() {
	s := settings{
		clientID: os.Getenv("HOSTED_CLIENT_ID"), clientSecret: os.Getenv("HOSTED_CLIENT_SECRET"), tag: os.Getenv("HOSTED_TAG"),
		controlURL: os.Getenv("HOSTED_CONTROL_URL"), resolver: os.Getenv("HOSTED_RESOLVER"),
	}
	if len(os.Args) != 2 || s.clientID == "" || s.clientSecret == "" || !strings.HasPrefix(s.tag, "tag:") {
		fmt.Fprintln(os.Stderr, usage)
		os.Exit(2)
	}
	s.product = os.Args[1]
	if err := run(s); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func run(s settings) error {
	signal.Ignore(syscall.SIGPIPE) // Ctrl-C also ends a program that reads the output
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	defer stop()
	t, err := newTrial(s, "tsappliance-test-"+strings.ToLower(rand.Text()[:6]))
	if err != nil {
		return err
	}
	fmt.Printf("All that this makes is named %s-*\n", t.prefix)

	passed := t.step(ctx, "login", 2*time.Minute, t.logIn)
	if passed {
		certified := t.step(ctx, "certificate", 5*time.Minute, t.fetchOverHTTPS)
		published := certified && t.step(ctx, "Funnel", 12*time.Minute, t.fetchThroughFunnel)
		hosted := t.step(ctx, "Service", 3*time.Minute, t.hostService)
		rolled := hosted && t.step(ctx, "rollout", 5*time.Minute, t.rollOut)
		passed = published && rolled
	}
	cleaned := t.step(context.WithoutCancel(ctx), "clean-up", 3*time.Minute, t.cleanUp)
	if !passed || !cleaned {
		return errors.New("not everything passed; the logs are in " + t.dir)
	}
	return os.RemoveAll(t.dir)
}

// step prints one line, and reports whether it passed.
func (t *trial) step(ctx context.Context, name string, limit time.Duration, do func(context.Context) (string, error)) bool {
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	began := time.Now()
	found, err := do(ctx)
	verdict := "ok"
	if err != nil {
		verdict, found = "FAIL", strings.ReplaceAll(err.Error(), t.clientSecret, "[redacted]")
	}
	fmt.Printf("%-4s  %-11s  %3.0f s  %s\n", verdict, name, time.Since(began).Seconds(), found)
	return err == nil
}

// await repeats check until it passes or ctx ends, and then returns the last error that it had time for.
func await(ctx context.Context, check func() error) error {
	last := check()
	for last != nil {
		select {
		case <-ctx.Done():
			return last
		case <-time.After(500 * time.Millisecond):
		}
		if err := check(); ctx.Err() == nil {
			last = err
		}
	}
	return nil
}
