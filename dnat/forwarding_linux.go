package dnat

import (
	"errors"
	"net"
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

// forwarding remembers what it has turned on, to turn it off again.
type forwarding struct {
	sysctls []string
	devices []int
}

func isOn(sysctl string) bool {
	text, _ := os.ReadFile(sysctlDir + sysctl)
	return strings.TrimSpace(string(text)) == "1"
}

func (f *forwarding) turnOn(sysctl string) error {
	if isOn(sysctl) {
		return nil
	}
	err := os.WriteFile(sysctlDir+sysctl, []byte("1"), 0)
	if err == nil {
		f.sysctls = append(f.sysctls, sysctl)
	}
	return err
}

// turnOnIPv4 works on each device through netlink. That needs only CAP_NET_ADMIN,
// where /proc/sys is read-only in any container that is not privileged.
func (f *forwarding) turnOnIPv4(tun netlink.Link) error {
	links, err := netlink.LinkList()
	if err != nil {
		return err
	}
	for _, link := range links {
		attrs := link.Attrs()
		if attrs.Flags&net.FlagLoopback != 0 || isOn("ipv4/conf/"+attrs.Name+"/forwarding") {
			continue
		}
		// Another device may have gone, or have no IPv4.
		if err := setDeviceConf(attrs.Index, confForwarding, 1); err != nil && attrs.Name == deviceName {
			return err
		} else if err == nil && attrs.Name != deviceName && !slices.Contains(f.devices, attrs.Index) {
			f.devices = append(f.devices, attrs.Index)
		}
	}
	// This makes the reverse path filter see the way back.
	return setDeviceConf(tun.Attrs().Index, confSrcValidMark, 1)
}

func (f *forwarding) restore() (err error) {
	for _, index := range f.devices {
		_ = setDeviceConf(index, confForwarding, 0) // it may have gone
	}
	for _, sysctl := range f.sysctls {
		err = errors.Join(err, os.WriteFile(sysctlDir+sysctl, []byte("0"), 0))
	}
	return err
}

func setDeviceConf(index, setting int, value uint32) error {
	request := nl.NewNetlinkRequest(unix.RTM_SETLINK, unix.NLM_F_ACK)
	info := nl.NewIfInfomsg(unix.AF_UNSPEC)
	info.Index = int32(index)
	spec := nl.NewRtAttr(unix.IFLA_AF_SPEC, nil)
	spec.AddRtAttr(unix.AF_INET, nil).AddRtAttr(unix.IFLA_INET_CONF, nil).AddRtAttr(setting, nl.Uint32Attr(value))
	request.AddData(info)
	request.AddData(spec)
	_, err := request.Execute(unix.NETLINK_ROUTE, 0)
	return err
}
