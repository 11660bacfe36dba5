package group

import (
	"reflect"
	"strconv"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
)

func TestWhatASharedSecretIsGiven(t *testing.T) {
	// Each is written as KEY=VALUE words. A key alone is to be removed.
	for name, c := range map[string]struct {
		inSecret, kept, posted, want string
		markedEmpty                  bool
	}{
		"the first replica founds it":       {want: "owner=ours"},
		"a later one leaves that":           {inSecret: "owner=theirs"},
		"a post is written":                 {inSecret: "owner=theirs", posted: "a=1", want: "a=1"},
		"and only once":                     {inSecret: "owner=theirs a=1", posted: "a=1"},
		"a removal is written":              {inSecret: "owner=theirs a=1", posted: "a", want: "a"},
		"another's removal stands":          {inSecret: "owner=theirs", kept: "owner=theirs a=1"},
		"lost data is put back":             {kept: "owner=theirs a=1", want: "owner=theirs a=1"},
		"a post wins over what is put back": {kept: "owner=theirs a=1", posted: "a=2", want: "owner=theirs a=2"},
		"one that was emptied on purpose":   {kept: "a=1", markedEmpty: true, want: "owner=ours"},
	} {
		s := &sharedSecret{founding: values("owner=ours"), kept: values(c.kept), posted: values(c.posted)}
		secret := &corev1.Secret{Data: values(c.inSecret)}
		secret.Annotations = map[string]string{annotationEmpty: strconv.FormatBool(c.markedEmpty)}
		if got := s.unsaved(secret); !reflect.DeepEqual(got, values(c.want)) {
			t.Errorf("%s: got %q, want %q", name, got, c.want)
		}
	}
}

func values(text string) map[string][]byte {
	data := map[string][]byte{}
	for word := range strings.FieldsSeq(text) {
		data[word] = nil
		if key, value, set := strings.Cut(word, "="); set {
			delete(data, word)
			data[key] = []byte(value)
		}
	}
	return data
}
