package manifest

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// maxBytes bounds all the files together.
const maxBytes = 16 << 20

// Files is a source of Specs in files and directories.
type Files struct {
	Paths []string
	// Options say which objects are ours. InCluster and Now are not read.
	Options
	// Stdin is what the path "-" reads.
	Stdin io.Reader
}

type file struct {
	path string
	data []byte
}

// snapshot is the files at one moment, or why they could not be read.
type snapshot struct {
	files  []file
	broken exposure.Problem
}

func (s snapshot) equal(other snapshot) bool {
	return s.broken == other.broken &&
		slices.EqualFunc(s.files, other.files, func(a, b file) bool { return a.path == b.path && bytes.Equal(a.data, b.data) })
}

func brokenFile(path string, err error) exposure.Problem {
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		err = fmt.Errorf("%w; check the path, and that user %d may read it", pathErr.Err, os.Getuid())
	}
	return exposure.ProblemFrom(exposure.Origin{File: path}, exposure.InvalidManifest, err)
}

func (f Files) read() (s snapshot) {
	room := maxBytes
	for _, given := range f.Paths {
		paths, err := expand(given)
		if err != nil {
			return snapshot{broken: brokenFile(given, err)}
		}
		for _, path := range paths {
			data, err := f.readFile(path, room)
			if err != nil {
				return snapshot{broken: brokenFile(path, err)}
			}
			room -= len(data)
			s.files = append(s.files, file{path, data})
		}
	}
	return s
}

// expand lists the manifests of a directory. It skips hidden names, which are an
// editor's or the kubelet's.
func expand(path string) ([]string, error) {
	if info, err := os.Stat(path); err != nil || !info.IsDir() {
		return []string{path}, nil //nolint:nilerr // reading it will say what is wrong
	}
	entries, err := os.ReadDir(path)
	var paths []string
	for _, entry := range entries {
		name := entry.Name()
		if name[0] != '.' && !entry.IsDir() && slices.Contains([]string{".yaml", ".yml", ".json"}, strings.ToLower(filepath.Ext(name))) {
			paths = append(paths, filepath.Join(path, name))
		}
	}
	return paths, err
}

func (f Files) readFile(path string, room int) ([]byte, error) {
	source := f.Stdin
	if path != "-" {
		opened, err := os.Open(path)
		if err != nil {
			return nil, err
		}
		defer opened.Close()
		source = opened
	}
	data, err := io.ReadAll(io.LimitReader(source, int64(room)+1))
	if err == nil && len(data) > room {
		err = fmt.Errorf("the manifests exceed the limit of %d MiB; leave out the kinds that are not served", maxBytes>>20)
	}
	return data, err
}

// Load reads the files once. Unless ok, the Spec holds only the reason.
func (f Files) Load() (spec exposure.Spec, ok bool) { return f.translate(f.read()) }

func (f Files) translate(s snapshot) (spec exposure.Spec, ok bool) {
	if s.broken != (exposure.Problem{}) {
		return exposure.Spec{Problems: []exposure.Problem{s.broken}}, false
	}
	var objects []*Object
	for _, file := range s.files {
		decoded, err := Decode(file.path, file.data)
		if err != nil {
			return f.translate(snapshot{broken: brokenFile(file.path, err)})
		}
		objects = append(objects, decoded...)
	}
	spec, _ = Translate(objects, Options{Classes: f.Classes, ProxyGroup: f.ProxyGroup, VIPs: f.VIPs, Now: time.Now()})
	if len(spec.Forwards)+len(spec.Routes)+len(spec.Rules)+len(spec.Problems) == 0 {
		spec.Problems = append(spec.Problems, exposure.NewProblem(exposure.Origin{File: strings.Join(f.Paths, ", ")}, exposure.NothingExposed,
			fmt.Sprintf("none of the %d objects is one to expose", len(objects)),
			"add a Connector, or an Ingress or Service of the class "+strings.Join(f.Classes, " or ")+"; --class names others"))
	}
	return spec, true
}
