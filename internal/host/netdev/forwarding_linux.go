package netdev

import (
	"errors"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

const sysctlDir = "/proc/sys/net/"

// These are IPv4 settings of a device, as netlink numbers them.
const (
	confForwarding   = 1
	confSrcValidMark = 24
)

// Forwarding remembers what it has turned on, to turn it off again.
type Forwarding struct {
	sysctls []string
	devices []deviceConf
}

func isOn(sysctl string) bool {
	text, err := os.ReadFile(sysctlDir + sysctl)
	return err == nil && strings.TrimSpace(string(text)) != "0"
}

// TurnOn sets a sysctl under net.
func (f *Forwarding) TurnOn(sysctl string) error {
	if isOn(sysctl) {
		return nil
	}
	err := os.WriteFile(sysctlDir+sysctl, []byte("1"), 0)
	if err == nil {
		f.sysctls = append(f.sysctls, sysctl)
	}
	return err
}

// TurnOnIPv4 works on each device through netlink. That needs only CAP_NET_ADMIN,
// where /proc/sys is read-only in any container that is not privileged.
func (f *Forwarding) TurnOnIPv4(tun netlink.Link) error {
	links, err := netlink.LinkList()
	if err != nil {
		return err
	}
	for _, link := range links {
		attrs := link.Attrs()
		if attrs.Flags&net.FlagLoopback != 0 || attrs.Index == tun.Attrs().Index {
			continue
		}
		conf := "ipv4/conf/" + attrs.Name
		if !isOn(conf + "/forwarding") {
			f.turnOnDevice(deviceConf{attrs.Index, confForwarding})
		}
		// The reverse path filter routes an answer as if it came from the TUN, and
		// from there nothing is routed without the mark.
		if (isOn(conf+"/rp_filter") || isOn("ipv4/conf/all/rp_filter")) && !isOn(conf+"/src_valid_mark") {
			f.turnOnDevice(deviceConf{attrs.Index, confSrcValidMark})
		}
	}
	return errors.Join(deviceConf{tun.Attrs().Index, confForwarding}.set(1), deviceConf{tun.Attrs().Index, confSrcValidMark}.set(1))
}

// turnOnDevice passes over a device that has gone, or has no IPv4.
func (f *Forwarding) turnOnDevice(c deviceConf) {
	if c.set(1) == nil && !slices.Contains(f.devices, c) {
		f.devices = append(f.devices, c)
	}
}

// Restore turns off all that was turned on.
func (f *Forwarding) Restore() (err error) {
	for _, c := range f.devices {
		_ = c.set(0) // it may have gone
	}
	for _, sysctl := range f.sysctls {
		err = errors.Join(err, os.WriteFile(sysctlDir+sysctl, []byte("0"), 0))
	}
	return err
}

type deviceConf struct{ index, setting int }

func (c deviceConf) set(value uint32) error {
	request := nl.NewNetlinkRequest(unix.RTM_SETLINK, unix.NLM_F_ACK)
	info := nl.NewIfInfomsg(unix.AF_UNSPEC)
	info.Index = int32(c.index)
	spec := nl.NewRtAttr(unix.IFLA_AF_SPEC, nil)
	spec.AddRtAttr(unix.AF_INET, nil).AddRtAttr(unix.IFLA_INET_CONF, nil).AddRtAttr(c.setting, nl.Uint32Attr(value))
	request.AddData(info)
	request.AddData(spec)
	_, err := request.Execute(unix.NETLINK_ROUTE, 0)
	return err
}

// IPNet returns a prefix as netlink takes it.
func IPNet(p netip.Prefix) *net.IPNet {
	return &net.IPNet{IP: p.Masked().Addr().AsSlice(), Mask: net.CIDRMask(p.Bits(), p.Addr().BitLen())}
}

// LinkAddr returns an address for a TUN, which can be used at once and brings no route with it.
func LinkAddr(addr netip.Addr) *netlink.Addr {
	return &netlink.Addr{IPNet: IPNet(netip.PrefixFrom(addr, addr.BitLen())), Flags: unix.IFA_F_NODAD | unix.IFA_F_NOPREFIXROUTE}
}

// HasNetAdmin reports whether the process has CAP_NET_ADMIN.
func HasNetAdmin() bool {
	var sets [2]unix.CapUserData
	return unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0]) == nil && sets[0].Effective&(1<<unix.CAP_NET_ADMIN) != 0
}
