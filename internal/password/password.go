// Package password reads and checks the hashes of htpasswd files. It is pure.
package password

import (
	"strings"

	"github.com/tg123/go-htpasswd"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// formats leaves out plain text, which any line that is not understood would pass for.
var formats = []htpasswd.PasswdParser{htpasswd.AcceptMd5, htpasswd.AcceptSha, htpasswd.AcceptBcrypt, htpasswd.AcceptSsha, htpasswd.AcceptCryptSha}

// parse returns nil for a hash that cannot be read. The parsers' errors would quote it.
func parse(hash exposure.PasswordHash) htpasswd.EncodedPasswd {
	for _, format := range formats {
		if parsed, err := format(string(hash)); parsed != nil && err == nil {
			return parsed
		}
	}
	return nil
}

// Matches may take as long as the hash's cost says.
func Matches(hash exposure.PasswordHash, password string) bool {
	parsed := parse(hash)
	return parsed != nil && parsed.MatchesPassword(password)
}

// ParseFile reads lines of USER:HASH.
func ParseFile(text string) (map[string]exposure.PasswordHash, error) {
	const cure = "make it with htpasswd -B or -m"
	users := map[string]exposure.PasswordHash{}
	for i, line := range strings.Split(strings.TrimPrefix(text, "\ufeff"), "\n") {
		line = strings.TrimSpace(line)
		if line == "" || line[0] == '#' {
			continue
		}
		user, rest, _ := strings.Cut(line, ":")
		hash, _, _ := strings.Cut(rest, ":") // a comment may follow
		if user == "" || parse(exposure.PasswordHash(hash)) == nil {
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
