package docker

import (
	"cmp"
	"fmt"
	"maps"
	"net/url"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/moby/moby/api/types/container"
	"tailscale.com/util/dnsname"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/source/apps"
	"github.com/tsappliance/tsappliance/internal/source/flags"
)

// secretsDir is the only place from which a label may have a key read. An image can carry labels.
const secretsDir = "/run/secrets/"

var (
	// olderForm is read only where there is no label for a port.
	olderForm = []string{"container_port", "scheme", "tlsvalidate", "funnel"}
	// withoutEffect are the beginnings of labels that change nothing of what is exposed.
	withoutEffect = []string{"enable", "dash.", "health_check", "autodetect", "auto_restart", "containeraccesslog", "tsnet_verbose", "runwebclient"}
)

func usesTsdproxy(c container.Summary) bool {
	isOn, _ := apps.ParseBool(labelsUnder(tsdproxyPrefix, c)["enable"]) // anything else is off
	return isOn
}

func (a *labelled) readTsdproxy(theirs labels) *exposure.Problem {
	a.Name, a.UserHeaders = dnsname.SanitizeLabel(nameOf(a.container)), exposure.UserHeadersSet
	for _, key := range slices.Sorted(maps.Keys(theirs)) {
		if err := a.setTsdproxy(key, theirs[key]); err != nil {
			return a.fault(tsdproxyPrefix+"."+key, err)
		}
	}
	if len(a.Ports) > 0 {
		return nil
	}
	text := "443/https:" + theirs["container_port"] + "/" + cmp.Or(theirs["scheme"], "http")
	if isOn, err := apps.ParseBool(theirs["tlsvalidate"]); err == nil && !isOn {
		text += ",no_tlsvalidate"
	}
	if isOn, _ := apps.ParseBool(theirs["funnel"]); isOn {
		text += ",tailscale_funnel"
	}
	return a.fault(tsdproxyPrefix+".container_port", a.addTsdproxyPort(tsdproxyPrefix+".enable", text))
}

func (a *labelled) setTsdproxy(key, value string) (err error) {
	switch {
	case strings.HasPrefix(key, "port."):
		return a.addTsdproxyPort(tsdproxyPrefix+"."+key, value)
	case key == "name":
		a.Name, err = exposure.ParseHostname(dnsname.SanitizeLabel(value))
	case key == "tags":
		return a.Set(key, value)
	case key == "domain":
		return a.AddHosts(value)
	case key == "identity_headers":
		return a.SetUserHeaders(value)
	case key == "ephemeral":
		a.Joining.Ephemeral, err = apps.ParseBool(value)
	case key == "authkey" && strings.HasPrefix(value, "file:"), key == "authkeyfile" && value != "" && !strings.HasPrefix(path.Clean(value), secretsDir):
		return exposure.Mistakef("a label may not have that file read").Cure("name one under %s in tsdproxy.authkeyfile", secretsDir)
	case key == "authkey" && strings.Contains(strings.ToLower(value), "baseurl"):
		return exposure.Mistakef("a label may not name an API server").Cure("remove baseURL from the key")
	case key == "authkey":
		a.Joining.AuthKey = value
	case key == "authkeyfile" && value != "":
		a.Joining.AuthKey = "file:" + path.Clean(value)
	case key == "proxyprovider" && value != "default" && value != "":
		return exposure.Mistakef("it may ask for another tailnet than this appliance's").Cure("remove the label if this tailnet is meant")
	case key == "authkeyfile", key == "proxyprovider", slices.Contains(olderForm, key):
	case !slices.ContainsFunc(withoutEffect, func(start string) bool { return strings.HasPrefix(key, start) }):
		a.warn(tsdproxyPrefix+"."+key, exposure.SettingIgnored, "this label has no effect", "check that the app works without it, then remove it")
	}
	return err
}

func (a *labelled) warn(label string, reason exposure.Reason, message, cure string) {
	a.Problems = append(a.Problems, exposure.NewProblem(a.Origin.At(fmt.Sprintf("%.100s", label)), reason, message, cure).AsWarning())
}

// addTsdproxyPort reads FRONT/PROTO[:BACK/PROTO][, OPTION]..., or FRONT/PROTO->URL.
func (a *labelled) addTsdproxyPort(label, text string) error {
	parts := strings.Split(text, ",")
	ends, redirect, redirects := strings.Cut(strings.TrimSpace(parts[0]), "->")
	front, back, _ := strings.Cut(ends, ":")
	ports, proto, _ := strings.Cut(strings.ToLower(strings.TrimSpace(front)), "/")
	backPort, scheme, _ := strings.Cut(strings.ToLower(strings.TrimSpace(back)), "/")
	kind, isKind := apps.KindOf(cmp.Or(proto, "https"))
	if !isKind {
		return exposure.Mistakef("%.100q is not a protocol", proto).Cure("write a port such as 443/https:8096/http, or 22/tcp:22/tcp")
	}
	p := apps.Port{Field: label, Kind: kind, Backend: exposure.Backend{TLS: exposure.BackendTLS{Public: true}}}
	for _, option := range parts[1:] {
		switch option = strings.TrimSpace(option); option {
		case "no_tlsvalidate":
			p.Backend.TLS.Public = false
		case "tailscale_funnel":
			p.Funnel = true
		case "no_autodetect", "":
		default:
			return exposure.Mistakef("%.100q is not an option", option).Cure("use no_tlsvalidate, tailscale_funnel or no_autodetect")
		}
	}
	if p.Funnel && kind != exposure.KindHTTPS {
		return exposure.Mistakef("only HTTPS can be published").Cure("remove tailscale_funnel")
	}
	if redirects {
		return a.addRedirect(p, ports, strings.TrimSpace(redirect))
	}
	backPort, err := a.orFirstPort(p, backPort, ports)
	if err != nil {
		return err
	}
	if kind == exposure.KindTCP || kind == exposure.KindUDP {
		return a.AddPorts(p, ports, itself+":"+backPort)
	}
	forwards, err := flags.ParseForwards(ports, itself+":"+backPort, exposure.TCP)
	for _, f := range forwards {
		err = cmp.Or(err, a.AddPorts(p, fmt.Sprint(f.Port), fmt.Sprintf("%s://%s:%d", cmp.Or(scheme, "http"), itself, cmp.Or(f.To.Port, f.Port))))
	}
	return err
}

// orFirstPort guesses a port that is not named, as tsdproxy does. A stream keeps its own, if the container has that.
func (a *labelled) orFirstPort(p apps.Port, named, front string) (string, error) {
	exposed := exposedPorts(a.container, p.Protocol())
	isFront := func(port uint16) bool { return strconv.Itoa(int(port)) == front }
	switch isStream := p.Kind == exposure.KindTCP || p.Kind == exposure.KindUDP; {
	case strings.Trim(named, "0123456789-") != "":
		return "", exposure.Mistakef("%.100q is not a port of the container", named).Cure("write one such as 8096")
	case named != "":
		return named, nil
	case isStream && (len(exposed) == 0 || slices.ContainsFunc(exposed, isFront)):
		return front, nil
	case len(exposed) == 0:
		return "", exposure.Mistakef("it names no port, and the container exposes none").Cure("add tsdproxy.port.1=443/https:8080/http, with the app's port")
	case len(exposed) > 1:
		a.warn(p.Field, exposure.PortsGuessed, "it names no port, so it leads to the first of "+describePorts(exposed), "name one in tsdproxy.port.1")
	}
	return strconv.Itoa(int(exposed[0])), nil
}

func (a *labelled) addRedirect(p apps.Port, port, location string) (err error) {
	u, err := url.Parse(location)
	if err != nil || u.Host == "" || p.Kind != exposure.KindHTTP && p.Kind != exposure.KindHTTPS {
		return exposure.Mistakef("it is not a redirect from HTTP to a URL").Cure("write one such as 80/http->https://example.com")
	}
	if p.Number, err = exposure.ParsePort(port); err != nil {
		return err
	}
	p.Redirect = exposure.Template(exposure.EscapeTarget(u.String()))
	return a.AddPort(p)
}
