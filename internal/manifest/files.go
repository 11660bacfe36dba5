package manifest

import (
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/files"
)

// Files returns the source of Specs in files and directories of manifests.
func Files(paths []string, stdin io.Reader, opts Options) files.Source {
	return files.Source{Paths: paths, Stdin: stdin, Translate: func(all []files.File) (exposure.Spec, *exposure.Problem) {
		var objects []*Object
		for _, file := range all {
			decoded, err := Decode(file.Path, file.Data)
			if objects = append(objects, decoded...); len(objects) > maxObjects {
				err = errTooManyObjects
			}
			if err != nil {
				return exposure.Spec{}, new(files.Broken(file.Path, err))
			}
		}
		now := opts
		now.Now = time.Now()
		spec, _ := Translate(objects, now)
		if len(spec.Forwards)+len(spec.Routes)+len(spec.Rules)+len(spec.Problems) == 0 {
			spec.Problems = append(spec.Problems, exposure.NewProblem(exposure.Origin{File: strings.Join(paths, ", ")}, exposure.NothingExposed,
				fmt.Sprintf("none of the %d objects is one to expose", len(objects)),
				"add a Connector, or an Ingress or Service of the class "+strings.Join(opts.Classes, " or ")+"; --class names others"))
		}
		return spec, nil
	}}
}
