package manifest

import (
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/source/files"
	"github.com/tsappliance/tsappliance/internal/source/sidecar/serveconfig"
)

// Files returns the source of Specs in files and directories of manifests.
func Files(paths []string, stdin io.Reader, opts Options) files.Source {
	return files.Source{Paths: paths, Stdin: stdin, Translate: func(all []files.File) (exposure.Spec, *exposure.Problem) {
		var objects []*Object
		var misplaced []exposure.Problem
		for _, file := range all {
			if serveconfig.Recognize(file.Data) {
				misplaced = append(misplaced, exposure.NewProblem(exposure.Origin{File: file.Path}, exposure.Skipped,
					"this is a serve config, and -f takes Kubernetes manifests", "give it to `check --serve-config`, or to a sidecar as TS_SERVE_CONFIG"))
				continue
			}
			decoded, err := Decode(file.Path, file.Data)
			objects = append(objects, decoded...)
			if len(objects) > maxObjects {
				err = errTooManyObjects
			}
			if err != nil {
				return exposure.Spec{}, new(files.Broken(file.Path, err))
			}
		}
		now := opts
		now.Now = time.Now()
		spec, _ := Translate(objects, now)
		spec.Problems = append(spec.Problems, misplaced...)
		noteCutFiles(&spec, all, objects)
		explained := slices.ContainsFunc(spec.AllProblems(), func(p exposure.Problem) bool { return !p.Warning })
		if !spec.Exposes() && !explained {
			spec.Problems = append(spec.Problems, exposure.NewProblem(exposure.Origin{File: strings.Join(paths, ", ")}, exposure.NothingExposed,
				fmt.Sprintf("none of the %d objects is one to expose", len(objects)),
				"add a Connector, or an Ingress, Service or Gateway of the class "+strings.Join(opts.Classes, " or ")+"; --class names others"))
		}
		return spec, nil
	}}
}
