package apiproxy

import (
	"fmt"
	"strings"
	"testing"

	"k8s.io/client-go/rest"
	clientcmd "k8s.io/client-go/tools/clientcmd/api"

	"github.com/tsappliance/tsappliance/internal/source/files"
)

const server = "https://10.96.0.1"

func TestConfigsThatCannotBeFollowed(t *testing.T) {
	for want, config := range map[string]rest.Config{
		"https:// URL":   {Host: "http://10.96.0.1", BearerToken: "t"},
		"with no path":   {Host: server + "/k8s/clusters/a", BearerToken: "t"},
		"has a plugin":   {Host: server, ExecProvider: &clientcmd.ExecConfig{Command: "login"}},
		"or `as`":        {Host: server, BearerToken: "t", Impersonate: rest.ImpersonationConfig{UserName: "ann"}},
		"no credentials": {Host: server},
	} {
		if _, err := Source(&config, Options{Mode: Auth}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%v, want an error with %q", err, want)
		}
	}
}

func TestTheTokenFile(t *testing.T) {
	source, err := Source(&rest.Config{Host: server, BearerToken: "stale", BearerTokenFile: "token"}, Options{Mode: Auth})
	if err != nil {
		t.Fatal(err)
	}
	for text, want := range map[string]string{"s3cret": "s3cret", " s3cret\r\n": "s3cret", "\n": "", "s3cret\nmore": ""} {
		spec, problem := source.Translate([]files.File{{Path: "token", Data: []byte(text)}})
		got := ""
		if problem == nil {
			got = spec.Sites[0].Listeners[0].Rules[0].Filters.KubeAPI.Token
			if printed := fmt.Sprintf("%v %+[1]v %#[1]v", spec.Sites[0].Listeners[0].Rules[0].Filters.KubeAPI); strings.Contains(printed, got) {
				t.Errorf("the token is printed: %s", printed)
			}
		} else if strings.Contains(problem.String(), "s3cret") {
			t.Errorf("the Problem has the token: %s", problem)
		}
		if got != want {
			t.Errorf("%q gives the token %q and the Problem %v; want %q", text, got, problem, want)
		}
	}
}

func TestNoAuthHasNoCredentials(t *testing.T) {
	config := &rest.Config{Host: server, BearerToken: "t", BearerTokenFile: "token", TLSClientConfig: rest.TLSClientConfig{CertFile: "crt", KeyFile: "key"}}
	source, err := Source(config, Options{Mode: NoAuth})
	if err != nil || len(source.Paths) > 0 {
		t.Fatalf("it reads %v; error: %v", source.Paths, err)
	}
	spec, problem := source.Translate(nil)
	if problem != nil {
		t.Fatal(problem)
	}
	rule := spec.Sites[0].Listeners[0].Rules[0]
	if api, secure := rule.Filters.KubeAPI, rule.Backends()[0].TLS; api.Impersonate || api.Token != "" || secure.Client.Cert != "" || !secure.Public {
		t.Errorf("impersonates: %t, has a token: %t, TLS: %+v", api.Impersonate, api.Token != "", secure)
	}
}
