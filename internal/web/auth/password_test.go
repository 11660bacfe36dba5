package auth

import (
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// secretHash is that of the password "secret".
const secretHash = "{SHA}5en6G6MezRroT3XKqkdPOmY/BfQ="

func TestParsePasswordFile(t *testing.T) {
	users, err := ParsePasswordFile("\ufeff# staff\r\nann:" + secretHash + ":a comment\r\n\nann:{SHA}2jmj7l5rSw0yVb/vlWAYkK/YBwk=\n")
	if err != nil || len(users) != 1 || !PasswordMatches(users["ann"], "secret") || PasswordMatches(users["ann"], "") {
		t.Errorf("got %d users and %v, or the first line of a user does not count", len(users), err)
	}
	for text, want := range map[string]string{
		"": "no user", "# none": "no user", "ann:hunter2": "line 1", "\n:" + secretHash: "line 2", "hunter2": "line 1",
	} {
		_, err := ParsePasswordFile(text)
		if err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%q gives %v, want %q and no password", text, err, want)
		}
	}
	if PasswordMatches("secret", "secret") {
		t.Error("plain text passes for a hash")
	}
}

func TestOnlyAKnownPasswordIsSparedTheWait(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := NewPasswords()
		expect := func(hash exposure.PasswordHash, given string, wantMatch, wantChecked bool, wantWait time.Duration) {
			t.Helper()
			start := time.Now()
			matches, checked := p.Check(t.Context(), hash, given)
			if waited := time.Since(start); matches != wantMatch || checked != wantChecked || waited != wantWait {
				t.Errorf("%.10q: matches %t, checked %t, after %v", given, matches, checked, waited)
			}
		}
		expect(secretHash, "secret", true, true, 0)
		expect(secretHash, "guess", false, true, 0)
		expect("{SHA}2jmj7l5rSw0yVb/vlWAYkK/YBwk=", "secret", false, true, 0)

		p.hashing <- struct{}{} // another check has the core
		expect(secretHash, "secret", true, true, 0)
		expect(secretHash, strings.Repeat("x", 1025), false, true, 0)
		expect(secretHash, "guess", false, false, 10*time.Second)

		for range cap(p.waiting) {
			go p.Check(t.Context(), secretHash, "guess")
		}
		synctest.Wait()
		expect(secretHash, "guess", false, false, 0)
	})
}
