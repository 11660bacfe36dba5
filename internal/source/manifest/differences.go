package manifest

import (
	"strings"

	networkingv1 "k8s.io/api/networking/v1"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// DifferencesFromNginx returns a warning for what ingress-nginx does unasked for an object of its class, and the appliance would not.
func DifferencesFromNginx(o *Object, opts Options) []exposure.Problem {
	ing, isIngress := o.Value.(*networkingv1.Ingress)
	if !isIngress || len(ing.Spec.TLS) == 0 || !strings.Contains(ClassOf(ing), "nginx") {
		return nil
	}
	a := annotations{object: o}
	var message string
	switch asked := plainKey(a.text(annotationSSLRedirect)); {
	case opts.HTTPRedirect, asked == "true", plainKey(a.text(annotationForceSSLRedirect)) == "true":
		return nil
	case asked == "false":
		message = "port 80 is closed for its TLS hosts, where nginx serves them"
	default:
		message = "port 80 is closed for its TLS hosts, where nginx redirects to HTTPS"
	}
	return []exposure.Problem{exposure.NewProblem(o.origin("spec.tls"), exposure.SettingIgnored, message, "run with --http-redirect").AsWarning()}
}
