package apps

import (
	"bytes"
	"cmp"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/source/files"
	"github.com/tsappliance/tsappliance/internal/source/manifest/decode"
)

// Files returns the source of the apps that are listed in some files.
func Files(paths []string, stdin io.Reader, opts Options) files.Source {
	return files.Source{Paths: paths, Stdin: stdin, Translate: func(read []files.File) (exposure.Spec, *exposure.Problem) {
		r := reader{NewList(opts), map[string]string{}}
		r.Spec.Inventory.Unended = map[string]bool{}
		for _, file := range read {
			if err := decode.Roots(file.Data, func(root decode.Value) error { return r.readRoot(file.Path, root) }); err != nil {
				return exposure.Spec{}, new(files.Broken(file.Path, err))
			}
			r.Spec.Inventory.Unended[file.Path] = !bytes.HasSuffix(file.Data, []byte("\n"))
		}
		return r.Spec, nil
	}}
}

type reader struct {
	*List
	// places says where each name is written.
	places map[string]string
}

// readRoot passes over keys that begin with x-, which hold anchors, as in a Compose file.
func (r reader) readRoot(path string, root decode.Value) error {
	pairs, err := root.Pairs()
	if err != nil {
		return err
	}
	for _, top := range pairs {
		switch {
		case strings.HasPrefix(top.Key, "x-"), top.Key == "apps" && top.IsNull():
		case top.Key != "apps":
			return at(top, top.Key, exposure.Mistakef("there is no such key").Cure("begin the file with apps:, and indent each app under it"))
		default:
			if err := r.readApps(path, top.Value); err != nil {
				return err
			}
		}
	}
	return nil
}

func (r reader) readApps(path string, list decode.Value) error {
	entries, err := list.Pairs()
	if err != nil {
		return err
	}
	for _, entry := range entries {
		if _, err := exposure.ParseHostname(entry.Key); err != nil {
			return at(entry, "apps", err)
		}
		// A key that has lost its indent would take a protection from the app above it.
		if slices.Contains(keys, entry.Key) {
			return at(entry, entry.Key, exposure.Mistakef("this is a key of an app, and cannot name one").Cure("indent it under its app"))
		}
		if place := r.places[entry.Key]; place != "" {
			return at(entry, entry.Key, exposure.Mistakef("the app is in %s already", place).Cure("keep one of the two"))
		}
		r.places[entry.Key] = fmt.Sprintf("%s, on line %d,", path, entry.Line)
		origin := exposure.Origin{File: path, Object: "app/" + entry.Key}
		if err := r.readApp(App{Origin: origin, Name: entry.Key}, entry); err != nil {
			r.Hold(exposure.ProblemFrom(origin, exposure.InvalidManifest, err))
		}
	}
	return nil
}

// readApp takes a backend alone for that of https.
func (r reader) readApp(a App, entry decode.Pair) (err error) {
	pairs := []decode.Pair{{Key: "https", Line: entry.Line, Value: entry.Value}}
	if entry.IsMapping() {
		pairs, err = entry.Pairs()
	}
	if err != nil {
		return err
	}
	for _, pair := range pairs {
		if err := a.setFrom(pair.Key, pair); err != nil {
			return err
		}
	}
	for i, p := range a.Ports {
		a.Ports[i].Backend.Pool = r.Spec.Pools.AddBy(exposure.ByFile, p.To)
	}
	return at(entry, "", r.Add(a))
}

func (a *App) setFrom(key string, pair decode.Pair) error {
	if kind, isPort := KindOf(key); isPort && key == string(kind) && pair.IsMapping() {
		ports, err := pair.Pairs()
		for _, port := range ports {
			err = cmp.Or(err, a.setFrom(key+"."+port.Key, port))
		}
		return err
	}
	texts, ok := pair.Texts()
	if !ok {
		return at(pair, key, exposure.Mistakef("it needs a value, or a list of them").Cure("give one, in quotes if it has a colon and a space, or remove the key"))
	}
	return at(pair, key, a.Set(key, strings.Join(texts, ",")))
}

// at adds the line and the key to an error, which may be nil.
func at(pair decode.Pair, key string, err error) error {
	switch {
	case err == nil:
		return nil
	case key == "":
		return fmt.Errorf("line %d: %w", pair.Line, err)
	}
	return fmt.Errorf("line %d: %.100s: %w", pair.Line, key, err)
}
