package main

import (
	"cmp"
	"encoding/base64"
	"errors"
	"io"
	"io/fs"
	"net/http"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/tsappliance/tsappliance/internal/domain"
	"github.com/tsappliance/tsappliance/internal/domain/dnszone"
)

var cloudflareToken = regexp.MustCompile(`^[\w.~+/=-]*$`)

// providerVariables reads those of a DNS provider, which have lego's names.
type providerVariables struct {
	// values are all that have been read.
	values []string
	err    error
}

// take returns the first of several spellings that is set, itself or as NAME_FILE. It removes them all from the environment.
func (v *providerVariables) take(names ...string) (value string) {
	for _, name := range names {
		text, path := takeEnv(name), takeEnv(name+"_FILE")
		if text != "" && path != "" {
			v.err = cmp.Or(v.err, usagef("%s and %[1]s_FILE are both set; unset one", name))
		} else if path != "" {
			text = v.readFile(name, path)
		}
		value = cmp.Or(value, strings.TrimSpace(text))
	}
	v.values = append(v.values, value)
	return value
}

// readFile names no path in its error, since that may be the credential itself, in the wrong variable.
func (v *providerVariables) readFile(name, path string) string {
	text, err := readSmallFile(path)
	if failure, ok := errors.AsType[*fs.PathError](err); ok {
		err = failure.Err
	}
	if err == nil && strings.TrimSpace(text) == "" {
		err = errors.New("the file is empty")
	}
	if err != nil {
		v.err = cmp.Or(v.err, usagef("%s_FILE: %w; mount a file that holds the value, or set %[1]s itself", name, err))
	}
	return text
}

func readSmallFile(path string) (string, error) {
	const limit = 1 << 20
	file, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer file.Close()
	text, err := io.ReadAll(transform.NewReader(io.LimitReader(file, limit), unicode.BOMOverride(transform.Nop)))
	return string(text), err
}

// apply gives cfg the one provider whose variables are set.
func (v *providerVariables) apply(cfg *domain.Config) error {
	token := v.take("CF_DNS_API_TOKEN", "CLOUDFLARE_DNS_API_TOKEN")
	server, program := v.take("RFC2136_NAMESERVER"), v.take("EXEC_PATH")
	var chosen []string
	for name, value := range map[string]string{"CF_DNS_API_TOKEN": token, "RFC2136_NAMESERVER": server, "EXEC_PATH": program} {
		if value != "" {
			chosen = append(chosen, name)
		}
	}
	slices.Sort(chosen)
	var err error
	switch {
	case len(chosen) == 0:
		err = usagef("--domain needs a DNS provider; set CF_DNS_API_TOKEN, RFC2136_NAMESERVER or EXEC_PATH")
	case len(chosen) > 1:
		err = usagef("--domain: %s each choose a DNS provider; set only one", strings.Join(chosen, " and "))
	case token != "":
		err = v.useCloudflare(cfg, token)
	case server != "":
		err = v.useRFC2136(cfg, server)
	default:
		err = v.useProgram(cfg, program)
	}
	cfg.Credentials = slices.DeleteFunc(cfg.Credentials, func(credential string) bool { return credential == "" })
	return cmp.Or(v.err, err)
}

func (v *providerVariables) useCloudflare(cfg *domain.Config, token string) error {
	zoneToken := v.take("CF_ZONE_API_TOKEN", "CLOUDFLARE_ZONE_API_TOKEN")
	if !cloudflareToken.MatchString(token + zoneToken) {
		return usagef("CF_DNS_API_TOKEN or CF_ZONE_API_TOKEN has characters that no token has; give only the token, with no quotes")
	}
	cfg.Provider = dnszone.NewCloudflare(token, zoneToken, cfg.Resolver, http.DefaultTransport)
	cfg.Credentials = []string{token, zoneToken}
	return nil
}

func (v *providerVariables) useRFC2136(cfg *domain.Config, server string) error {
	server, err := dnsServer("RFC2136_NAMESERVER", server)
	p := &dnszone.RFC2136{Server: server, Key: v.take("RFC2136_TSIG_KEY"), Secret: v.take("RFC2136_TSIG_SECRET")}
	p.Algorithm = strings.ToLower(strings.TrimSuffix(cmp.Or(v.take("RFC2136_TSIG_ALGORITHM"), "hmac-sha1"), "."))
	_, secretErr := base64.StdEncoding.DecodeString(p.Secret)
	switch {
	case err != nil:
		return err
	case (p.Key == "") != (p.Secret == ""):
		return usagef("RFC2136_TSIG_KEY and RFC2136_TSIG_SECRET go together; set both")
	case secretErr != nil:
		return usagef("RFC2136_TSIG_SECRET is not in base64; give only the secret, with no quotes")
	case !slices.Contains(dnszone.TSIGAlgorithms, p.Algorithm):
		return usagef("RFC2136_TSIG_ALGORITHM is not known; use one of %s", strings.Join(dnszone.TSIGAlgorithms, ", "))
	}
	cfg.Provider, cfg.Credentials = p, []string{p.Secret}
	if len(cfg.Resolver.Servers) == 0 { // the primary knows its own zones best
		cfg.Resolver.Servers = []string{server}
	}
	return nil
}

// useProgram has the challenges met one at a time, as lego does: many such programs keep one value for a name.
func (v *providerVariables) useProgram(cfg *domain.Config, program string) error {
	path, err := exec.LookPath(program)
	if err != nil {
		return usagef("EXEC_PATH: %w; mount a program that this user may run", err)
	}
	if mode := v.take("EXEC_MODE"); mode != "" {
		return usagef("EXEC_MODE is not supported; unset it, and have the program take the record's name and its value")
	}
	seconds, err := strconv.Atoi(cmp.Or(v.take("EXEC_SEQUENCE_INTERVAL"), "60"))
	if err != nil || seconds < 1 || seconds > 600 {
		return usagef("EXEC_SEQUENCE_INTERVAL is not a number of seconds; use 1 to 600")
	}
	isOurs := func(variable string) bool {
		return strings.HasPrefix(variable, "TS_") || strings.HasPrefix(variable, "TSAPPLIANCE_")
	}
	cfg.Provider = &dnszone.Program{Path: path, Env: slices.DeleteFunc(os.Environ(), isOurs)}
	cfg.ChallengeGap = time.Duration(seconds) * time.Second
	return nil
}
