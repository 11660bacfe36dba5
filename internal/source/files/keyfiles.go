package files

import (
	"fmt"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// KeyPairSource returns the source of a Spec that holds only the certificate in two files, which may be one.
func KeyPairSource(certPath, keyPath string) Source {
	origin := exposure.Origin{File: certPath, Field: "--tls-cert"}
	broken := func(message, cure string) (exposure.Spec, *exposure.Problem) {
		return exposure.Spec{}, new(exposure.NewProblem(origin, exposure.CertificateInvalid, message, cure))
	}
	return Source{Paths: []string{certPath, keyPath}, Translate: func(read []File) (exposure.Spec, *exposure.Problem) {
		if len(read) != 2 || read[0].Path != certPath || read[1].Path != keyPath {
			return broken("it or its key is a directory", "name the two files")
		}
		parsed, err := ParseKeyPair(exposure.KeyPair{Cert: string(read[0].Data), Key: string(read[1].Data)})
		if err != nil {
			return broken(fmt.Sprintf("it cannot be used with the key %s: %v", keyPath, err),
				"give the certificate with its chain, and then its key, both in PEM")
		}
		return exposure.Spec{Supplied: []exposure.Supplied{{Origin: origin, Pair: parsed.Pair, Names: parsed.Names()}}}, nil
	}}
}
