package exposure

import (
	"regexp"
	"slices"
	"strings"
)

// Template is a text in which some parts of a request may stand. No header and no URL can hold
// the byte that marks a Variable, so each of those is a Template that stands for itself.
type Template string

const variableMark = "\x00"

// Variable is a part of a request, by nginx's name for it.
type Variable string

// The Variables. Beside these there are the three families below.
const (
	VariableScheme        Variable = "scheme"
	VariableHTTPS         Variable = "https"
	VariableHost          Variable = "host"
	VariableHostHeader    Variable = "http_host"
	VariablePort          Variable = "server_port"
	VariableProtocol      Variable = "server_protocol"
	VariableMethod        Variable = "request_method"
	VariableURI           Variable = "request_uri"
	VariableEscapedURI    Variable = "escaped_request_uri"
	VariablePath          Variable = "uri"
	VariableQuery         Variable = "args"
	VariableQueryMark     Variable = "is_args"
	VariableClient        Variable = "remote_addr"
	VariableClientPort    Variable = "remote_port"
	VariableUser          Variable = "remote_user"
	VariableRequestID     Variable = "req_id"
	VariableNamespace     Variable = "namespace"
	VariableObject        Variable = "ingress_name"
	VariableService       Variable = "service_name"
	VariableServicePort   Variable = "service_port"
	VariableVerified      Variable = "ssl_client_verify"
	VariableSubject       Variable = "ssl_client_s_dn"
	VariableIssuer        Variable = "ssl_client_i_dn"
	VariableSerial        Variable = "ssl_client_serial"
	VariableFingerprint   Variable = "ssl_client_fingerprint"
	VariableClientCertPEM Variable = "ssl_client_escaped_cert"
)

// Each of these is followed by the name of a header, a cookie or a query's parameter.
const HeaderVariables, CookieVariables, QueryVariables = "http_", "cookie_", "arg_"

var (
	variables = []Variable{
		VariableScheme, VariableHTTPS, VariableHost, VariablePort, VariableProtocol, VariableMethod, VariableURI, VariableEscapedURI,
		VariablePath, VariableQuery, VariableQueryMark, VariableClient, VariableClientPort, VariableUser, VariableRequestID,
		VariableNamespace, VariableObject, VariableService, VariableServicePort,
		VariableVerified, VariableSubject, VariableIssuer, VariableSerial, VariableFingerprint, VariableClientCertPEM,
	}
	synonyms = map[Variable]Variable{
		"pass_access_scheme": VariableScheme, "server_name": VariableHost, "best_http_host": VariableHostHeader,
		"pass_port": VariablePort, "pass_server_port": VariablePort, "document_uri": VariablePath, "query_string": VariableQuery,
		"binary_remote_addr": VariableClient, "realip_remote_addr": VariableClient, "the_real_ip": VariableClient,
		"proxy_add_x_forwarded_for": VariableClient, "full_x_forwarded_for": VariableClient, "request_id": VariableRequestID,
		"content_type": "http_content_type", "content_length": "http_content_length",
	}
	inAFamily       = regexp.MustCompile(`^(` + HeaderVariables + `|` + CookieVariables + `|` + QueryVariables + `)\w+$`)
	writtenVariable = regexp.MustCompile(`\$(\{[^}]*\}|\w*)`)
)

// Template returns the one that has only v.
func (v Variable) Template() Template { return Template(variableMark + v + variableMark) }

// ParseTemplate reads a text with nginx's variables, as $name or ${name}.
func ParseTemplate(text string) (_ Template, err error) {
	const mostVariables = 32
	if strings.Contains(text, variableMark) || strings.Count(text, "$") > mostVariables {
		return "", Mistakef("it has a control character, or more than %d variables", mostVariables).Cure("shorten it")
	}
	text = writtenVariable.ReplaceAllStringFunc(text, func(written string) string {
		v := Variable(strings.ToLower(strings.Trim(written, "${}")))
		if usual, isSynonym := synonyms[v]; isSynonym {
			v = usual
		}
		if !slices.Contains(variables, v) && !inAFamily.MatchString(string(v)) {
			err = Mistakef("the variable %.40s is not known", written).Cure("use one such as $host, $request_uri, $remote_addr or $http_NAME")
		}
		return string(v.Template())
	})
	return Template(text), err
}

// IsPlain reports whether it has no Variable.
func (t Template) IsPlain() bool { return !strings.Contains(string(t), variableMark) }

// Fill returns the text with a value in place of each Variable. No value is read for further Variables.
func (t Template) Fill(value func(Variable) string) string {
	if t.IsPlain() {
		return string(t)
	}
	var filled strings.Builder
	isVariable := false
	for part := range strings.SplitSeq(string(t), variableMark) {
		if isVariable {
			part = value(Variable(part))
		}
		filled.WriteString(part)
		isVariable = !isVariable
	}
	return filled.String()
}

// Sample fills each Variable with a plain word, so that the rest can be checked.
func (t Template) Sample() string { return t.Fill(func(Variable) string { return "x" }) }
