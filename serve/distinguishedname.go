package serve

import (
	"cmp"
	"encoding/asn1"
	"fmt"
	"slices"
	"strings"
)

// attributeNames are OpenSSL's short names, by their object identifiers.
var attributeNames = map[string]string{
	"2.5.4.3": "CN", "2.5.4.4": "SN", "2.5.4.5": "serialNumber", "2.5.4.6": "C", "2.5.4.7": "L", "2.5.4.8": "ST",
	"2.5.4.9": "street", "2.5.4.10": "O", "2.5.4.11": "OU", "2.5.4.12": "title", "2.5.4.13": "description",
	"2.5.4.15": "businessCategory", "2.5.4.17": "postalCode", "2.5.4.41": "name", "2.5.4.42": "GN",
	"2.5.4.43": "initials", "2.5.4.44": "generationQualifier", "2.5.4.46": "dnQualifier", "2.5.4.65": "pseudonym",
	"2.5.4.72": "role", "2.5.4.97": "organizationIdentifier",
	"1.2.840.113549.1.9.1": "emailAddress", "1.2.840.113549.1.9.2": "unstructuredName",
	"0.9.2342.19200300.100.1.1": "UID", "0.9.2342.19200300.100.1.3": "mail", "0.9.2342.19200300.100.1.25": "DC",
}

type nameAttribute struct {
	Type  asn1.ObjectIdentifier
	Value asn1.RawValue
}

// nameAttributeSET is read as a set, since its name ends so.
type nameAttributeSET []nameAttribute

// distinguishedName writes OpenSSL's form of RFC 2253, as nginx does: the certificate's own attributes, from last to first.
func distinguishedName(raw []byte) string {
	var name []nameAttributeSET
	_, _ = asn1.Unmarshal(raw, &name) // TLS has parsed it
	var parts []string
	for _, set := range slices.Backward(name) {
		var attributes []string
		for _, attribute := range slices.Backward(set) {
			attributes = append(attributes, attribute.text())
		}
		parts = append(parts, strings.Join(attributes, "+"))
	}
	return strings.Join(parts, ",")
}

func (a nameAttribute) text() string {
	name := attributeNames[a.Type.String()]
	var value string
	_, err := asn1.Unmarshal(a.Value.FullBytes, &value)
	if name == "" || err != nil {
		return fmt.Sprintf("%s=#%X", cmp.Or(name, a.Type.String()), a.Value.FullBytes)
	}
	text := []byte(name + "=")
	for i, c := range []byte(value) {
		switch {
		case c < ' ' || c > '~':
			text = fmt.Appendf(text, `\%02X`, c)
		case strings.IndexByte(`,+"\<>;`, c) >= 0, c == '#' && i == 0, c == ' ' && (i == 0 || i == len(value)-1):
			text = append(text, '\\', c)
		default:
			text = append(text, c)
		}
	}
	return string(text)
}
