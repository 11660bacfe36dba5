package main

import (
	"syscall"
	"testing"
)

func TestARestartMayCutOnlyOneRequest(t *testing.T) {
	const reset, refused = syscall.ECONNRESET, syscall.ECONNREFUSED
	for name, c := range map[string]struct {
		answers []error
		passes  bool
	}{
		"one cut":                     {[]error{nil, reset, nil, nil}, true},
		"two cuts":                    {[]error{reset, nil, nil, reset}, false},
		"no host after the cut":       {[]error{reset, refused}, false},
		"a connection that is denied": {[]error{nil, refused}, false},
	} {
		var sent traffic
		for len(c.answers) > 0 {
			sent.call(func() error {
				answer := c.answers[0]
				c.answers = c.answers[1:]
				return answer
			})
		}
		if err := sent.err(); (err == nil) != c.passes {
			t.Errorf("%s: %v", name, err)
		}
	}
}
