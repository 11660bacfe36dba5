// Package auth says who a caller is: it checks passwords against htpasswd files, and names a peer to
// Kubernetes by the rules of the Tailscale operator's proxy. It does no I/O.
package auth

import (
	"strings"

	"github.com/tg123/go-htpasswd"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// hashFormats leaves out plain text, which any line that is not understood would pass for.
var hashFormats = []htpasswd.PasswdParser{htpasswd.AcceptMd5, htpasswd.AcceptSha, htpasswd.AcceptBcrypt, htpasswd.AcceptSsha, htpasswd.AcceptCryptSha}

// parseHash returns nil for a hash that cannot be read. The parsers' errors would quote it.
func parseHash(hash exposure.PasswordHash) htpasswd.EncodedPasswd {
	for _, format := range hashFormats {
		if parsed, err := format(string(hash)); parsed != nil && err == nil {
			return parsed
		}
	}
	return nil
}

// PasswordMatches may take as long as the hash's cost says.
func PasswordMatches(hash exposure.PasswordHash, password string) bool {
	parsed := parseHash(hash)
	return parsed != nil && parsed.MatchesPassword(password)
}

// ParsePasswordFile reads lines of USER:HASH.
func ParsePasswordFile(text string) (map[string]exposure.PasswordHash, error) {
	const cure = "make it with htpasswd -B or -m"
	users := map[string]exposure.PasswordHash{}
	for i, line := range strings.Split(strings.TrimPrefix(text, "\ufeff"), "\n") {
		line = strings.TrimSpace(line)
		if line == "" || line[0] == '#' {
			continue
		}
		user, rest, _ := strings.Cut(line, ":")
		hash, _, _ := strings.Cut(rest, ":") // a comment may follow
		if user == "" || parseHash(exposure.PasswordHash(hash)) == nil {
			return nil, exposure.Mistakef("line %d is not a user with a bcrypt, MD5 or SHA hash", i+1).Cure(cure)
		}
		if _, repeated := users[user]; !repeated {
			users[user] = exposure.PasswordHash(hash)
		}
	}
	if len(users) == 0 {
		return nil, exposure.Mistakef("it has no user").Cure(cure)
	}
	return users, nil
}
