package main

import (
	"errors"
	"fmt"
	"syscall"
)

// traffic counts the requests of one restart.
type traffic struct {
	requests, cut int
	failures      []error
}

// call sends one request. An open connection does not survive a move, so a restart may cut
// the one request that is under way. The next host must be there already.
func (t *traffic) call(fetch func() error) {
	t.requests++
	err := fetch()
	if errors.Is(err, syscall.ECONNRESET) && t.cut == 0 {
		t.cut++
		err = fetch()
	}
	if err != nil {
		t.failures = append(t.failures, err)
	}
}

func (t *traffic) err() error {
	if len(t.failures) == 0 {
		return nil
	}
	return fmt.Errorf("%d of %d requests failed, the first with: %w", len(t.failures), t.requests, t.failures[0])
}
