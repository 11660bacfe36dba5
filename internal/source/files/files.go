// Package files reads the files that a Spec comes from, and follows them until the
// context of [Source.Watch] ends. What they mean is for its callers to say.
package files

import (
	"bytes"
	"cmp"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// maxBytes bounds all the files together.
const maxBytes = 16 << 20

// Source is a source of Specs in files and directories.
type Source struct {
	Paths []string
	// Stdin is what the path "-" reads.
	Stdin io.Reader
	// Reload, if set, has Watch look at the files now.
	Reload <-chan os.Signal
	// MayBeMissing reads a file that does not exist as an empty one.
	MayBeMissing bool
	// Translate returns a Problem, from Broken, if the files make no Spec at all.
	Translate func([]File) (exposure.Spec, *exposure.Problem)
}

// File is the text of one file, in UTF-8.
type File struct {
	Path string
	Data []byte
}

// snapshot is the files at one moment, or why they could not be read.
type snapshot struct {
	files  []File
	broken exposure.Problem
	// doubt names a file or a directory that is empty, as a failed write or a missing mount leaves it.
	doubt string
}

func (s snapshot) equal(other snapshot) bool {
	return s.broken == other.broken && s.doubt == other.doubt &&
		slices.EqualFunc(s.files, other.files, func(a, b File) bool { return a.Path == b.Path && bytes.Equal(a.Data, b.Data) })
}

// Broken returns the Problem of a file that cannot be read at all.
func Broken(path string, err error) exposure.Problem {
	return exposure.ProblemFrom(exposure.Origin{File: path}, exposure.InvalidManifest, withCure(err))
}

func withCure(err error) error {
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		return exposure.Mistakef("%w", pathErr.Err).Cure("check the path, and that user %d may read it", os.Getuid())
	}
	return err
}

func (f Source) read() (s snapshot) {
	room := maxBytes
	for _, given := range f.Paths {
		paths, err := expand(given)
		if err != nil {
			return snapshot{broken: Broken(given, err)}
		}
		if len(paths) == 0 {
			s.doubt = given + " has no manifest; if that is meant, put a .yaml file with only a comment in it"
		}
		for _, path := range paths {
			data, err := f.readFile(path, room)
			if err != nil && (!f.MayBeMissing || !errors.Is(err, fs.ErrNotExist)) {
				return snapshot{broken: Broken(path, err)}
			}
			room -= len(data)
			text, err := Text(data)
			if err != nil {
				return snapshot{broken: Broken(path, err)}
			}
			if len(bytes.Trim(text, "- \t\r\n")) == 0 {
				s.doubt = path + " is empty; if that is meant, remove it or leave a comment in it"
			}
			s.files = append(s.files, File{path, text})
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

func (f Source) readFile(path string, room int) ([]byte, error) {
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
		err = exposure.Mistakef("the input exceeds the limit of %d MiB", maxBytes>>20).Cure("leave out what is not served")
	}
	return data, err
}

// ReadText reads one file once, as a Source would.
func ReadText(path string) ([]byte, error) {
	data, err := Source{Stdin: strings.NewReader("")}.readFile(path, maxBytes)
	if err != nil {
		return nil, withCure(err)
	}
	return Text(data)
}

// Text follows a byte order mark, and drops it.
func Text(data []byte) ([]byte, error) {
	text, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), data)
	return text, err
}

// Load reads the files once. Unless ok, the Spec holds only the reason.
func (f Source) Load() (spec exposure.Spec, ok bool) { return f.translate(f.read()) }

func (f Source) translate(s snapshot) (spec exposure.Spec, ok bool) {
	broken := &s.broken
	if s.broken == (exposure.Problem{}) {
		spec, broken = f.Translate(s.files)
	}
	if broken != nil {
		return exposure.Spec{Problems: []exposure.Problem{*broken}}, false
	}
	spec.Inventory.Doubt = cmp.Or(s.doubt, spec.Inventory.Doubt)
	return spec, true
}
