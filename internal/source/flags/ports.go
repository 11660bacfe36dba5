package flags

import (
	"cmp"
	"fmt"
	"net"
	"strings"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// maxShiftedPorts bounds a range that leads to other ports. Each of those is a backend, and a firewall rule.
const maxShiftedPorts = 256

// Forward is a port, and where it leads. An Endpoint with no port keeps the same.
type Forward struct {
	Port uint16
	To   exposure.Endpoint
}

// parseForwards reads PORT=HOST:PORT, or FIRST-LAST=HOST[:PORT[-PORT]].
func parseForwards(flag, text string, proto exposure.Protocol) ([]Forward, error) {
	ports, target, ok := strings.Cut(text, "=")
	if !ok {
		return nil, fmt.Errorf("%s: %q is not PORT=HOST:PORT; write one such as 5432=10.0.0.7:5432", flag, text)
	}
	forwards, err := ParseForwards(ports, target, proto)
	if err != nil {
		return nil, fmt.Errorf("%s %s: %w", flag, text, err)
	}
	return forwards, nil
}

// ParseForwards reads a port and HOST:PORT, or FIRST-LAST and HOST[:PORT[-PORT]].
func ParseForwards(ports, target string, proto exposure.Protocol) ([]Forward, error) {
	if strings.Index(ports, "-") > 0 {
		return parseRange(ports, target)
	}
	parse := exposure.ParseEndpoint
	if proto == exposure.TCP && exposure.IsSocket(target) {
		parse = exposure.ParseSocket
	}
	port, portErr := exposure.ParsePort(ports)
	endpoint, err := parse(target)
	return []Forward{{port, endpoint}}, cmp.Or(portErr, err)
}

func parseRange(ports, target string) (forwards []Forward, err error) {
	from, err := parsePortRange(ports)
	if err != nil {
		return nil, err
	}
	host, to, err := parseRangeTarget(target, from)
	switch {
	case err != nil:
		return nil, err
	case to.size() != 1 && to.size() != from.size():
		return nil, fmt.Errorf("%d ports cannot lead to %d; give as many, or one for all", from.size(), to.size())
	case to.size() != 1 && to != from && from.size() > maxShiftedPorts:
		return nil, fmt.Errorf("a range that leads to other ports may have %d at most; keep the ports as they are, or split it", maxShiftedPorts)
	}
	for i := range from.size() {
		endpoint := exposure.Endpoint{Host: host}
		if to != from || from.size() == 1 {
			endpoint.Port = to.first + uint16(i%to.size())
		}
		forwards = append(forwards, Forward{from.first + uint16(i), endpoint})
	}
	return forwards, nil
}

// parseRangeTarget takes a host without ports to have the same as the frontend.
func parseRangeTarget(target string, same portRange) (exposure.Host, portRange, error) {
	hostText, ports, err := net.SplitHostPort(target)
	to := same
	if err == nil {
		to, err = parsePortRange(ports)
	} else {
		hostText, err = strings.Trim(target, "[]"), nil
	}
	host, hostErr := exposure.ParseHost(hostText)
	return host, to, cmp.Or(err, hostErr)
}

type portRange struct{ first, last uint16 }

func (r portRange) size() int { return int(r.last-r.first) + 1 }

func parsePortRange(text string) (portRange, error) {
	firstText, lastText, isRange := strings.Cut(text, "-")
	if !isRange {
		lastText = firstText
	}
	first, firstErr := exposure.ParsePort(firstText)
	last, lastErr := exposure.ParsePort(lastText)
	if err := cmp.Or(firstErr, lastErr); err != nil {
		return portRange{}, err
	}
	if last < first {
		return portRange{}, fmt.Errorf("the range %s runs backwards; write %d-%d", text, last, first)
	}
	return portRange{first, last}, nil
}
