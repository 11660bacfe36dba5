package appliance

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/scratch"
)

// PagePort is the home node's, for those who may see the page.
const PagePort = 9004

// privateSocket lies in a directory of its own, since a port on loopback could be reached through any forward to this host.
type privateSocket struct {
	net.Listener
	dir string
}

func (s privateSocket) Close() error { return errors.Join(s.Listener.Close(), os.RemoveAll(s.dir)) }

// openTailnetPage adds a source that leads the page's audience to the socket that it returns. With no audience, that is nil.
func openTailnetPage(cfg *Config) (net.Listener, error) {
	if cfg.PageAudience == nil {
		return nil, nil //nolint:nilnil // there is none to open
	}
	dir, err := scratch.Dir(cfg.Node.StateDir)
	if err != nil {
		return nil, fmt.Errorf("--page-allow: %w", err)
	}
	path := filepath.Join(dir, "page")
	endpoint, err := exposure.ParseSocket("unix:" + path)
	var ln net.Listener
	if err == nil {
		ln, err = net.Listen("unix", path)
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("--page-allow: %w", err), os.RemoveAll(dir))
	}
	var spec exposure.Spec
	l := exposure.Forward(exposure.Origin{Field: "--page-allow"}, exposure.TCP, PagePort, spec.Pools.Add(endpoint), "")
	l.Streams[0].Audience, l.Streams[0].Allow = cfg.PageAudience, []netip.Prefix{}
	spec.Expose(exposure.Site{Listeners: []exposure.Listener{l}})
	cfg.Sources = slices.Concat([]Source{Fixed(spec)}, cfg.Sources)
	return privateSocket{ln, dir}, nil
}
