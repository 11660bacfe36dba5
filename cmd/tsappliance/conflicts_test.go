package main

import (
	"strings"
	"testing"
)

func TestOnlyRealConflictsAreRefused(t *testing.T) {
	const perObject = "--node-per-object --watch ingress "
	for args, want := range map[string]string{
		"--watch ingress -f apps --tcp 5432=db:5432 --route 10.0.0.0/24":           "",
		"--proxy-group edge -f apps --https 443=http://web --default-tls-secret a": "",
		perObject + "--socks5 1055 --http-proxy 1055 --egress 5432=db:5432":        "",
		perObject + "--watch egress --egress-selector a=b --lease egress":          "",
		perObject + "--socket /run/ts.sock --hostname home":                        "",
		perObject + "--vip 100.64.200.1 --tcp 5432=db:5432":                        "",
		perObject + "--service svc:db --tcp 5432=db:5432":                          "",
		perObject + "--lease edge":                                                 "",
		perObject + "--vip-pool 100.64.200.0/24":                                   "",
		perObject + "--proxy-group edge --service-per-object --lease edge":         "",

		perObject + "--lease edge --socket /run/ts.sock": "ties them to one",
		perObject + "--engine kernel":                    "leave out --engine kernel",
		perObject + "--wireguard-port 41641":             "is one port",
		perObject + "--advertise-endpoint :41641":        "leads to one port",
		perObject + "--hostname home":                    "each object names its own",
		perObject + "--service svc:db":                   "have nothing to serve",
		"--kube-api-proxy auth --watch ingress":          "serves nothing else",
		"--kube-api-proxy auth --socks5 1055":            "serves nothing else",
		"--vip 100.64.200.1 --service svc:db --dnat db":  "exclude each other",
		"--vip-pool 100.64.200.0/24 --proxy-group edge":  "--vip-pool is not used",
		"--exit-node --use-exit-node far --socks5 1055":  "cannot use far",
		"--watch ingress --state-secret web --ephemeral": "exclude each other",
	} {
		parser, err := newParser()
		if err != nil {
			t.Fatal(err)
		}
		parsed, err := parser.Parse(strings.Fields("run " + args))
		if err != nil {
			t.Fatal(err)
		}
		err = parsed.Selected().Target.Addr().Interface().(*settings).checkConflicts()
		if (err == nil) != (want == "") || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", args, err, want)
		}
	}
}
