package podnet

import (
	"net/netip"
	"os"
	"slices"
	"strings"

	"tailscale.com/net/tsaddr"
)

// The file keeps what it held as comments, so that the next process can put that back if this
// one is killed. A container often has no other place to write.
const (
	heading     = "# Written by tsappliance, which puts the lines after #> back when it stops.\n"
	savedPrefix = "#>"
)

// resolvConf is written in place: in a container it is a mount, which the pod's others share.
type resolvConf struct{ path string }

// read returns what the file holds, and what it would without us.
func (r resolvConf) read() (now, original string) {
	text, _ := os.ReadFile(r.path) // a missing one is an empty one
	rest, isOurs := strings.CutPrefix(string(text), heading)
	if !isOurs {
		return rest, rest
	}
	for line := range strings.Lines(rest) {
		if saved, isSaved := strings.CutPrefix(line, savedPrefix); isSaved {
			original += saved
		}
	}
	return string(text), original
}

func (r resolvConf) resolvers() (addrs []netip.AddrPort) {
	_, original := r.read()
	for line := range strings.Lines(original) {
		keyword, values := cutWord(line)
		if keyword != "nameserver" || len(values) == 0 {
			continue
		}
		if addr, err := netip.ParseAddr(values[0]); err == nil && addr != tsaddr.TailscaleServiceIP() {
			addrs = append(addrs, netip.AddrPortFrom(addr, dnsPort))
		}
	}
	return addrs
}

func (r resolvConf) write(now, want string) error {
	if now == want {
		return nil
	}
	return os.WriteFile(r.path, []byte(want), 0o644)
}

func (r resolvConf) restore() error { return r.write(r.read()) }

// takeOver names the tailnet's resolver, and its search domains before the host's. The options stay.
func (r resolvConf) takeOver(search []string) error {
	now, original := r.read()
	search = slices.DeleteFunc(slices.Clone(search), func(name string) bool { return strings.ContainsAny(name, " \t\r\n") })
	var own []string
	var options, saved string
	for line := range strings.Lines(original) {
		saved += savedPrefix + line
		switch keyword, values := cutWord(line); keyword {
		case "search", "domain":
			own = values
		case "options":
			options += strings.TrimSpace(line) + "\n"
		}
	}
	want := heading + "nameserver " + tsaddr.TailscaleServiceIP().String() + "\n"
	search = append(search, own...)
	if len(search) > 0 {
		want += "search " + strings.Join(search, " ") + "\n"
	}
	return r.write(now, want+options+saved)
}

func cutWord(line string) (first string, rest []string) {
	words := strings.Fields(line)
	if len(words) == 0 {
		return "", nil
	}
	return words[0], words[1:]
}
