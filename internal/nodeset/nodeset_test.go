package nodeset

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/internal/node"
)

// A change here would lose every stored node.
func TestNamesAreStableAndDistinct(t *testing.T) {
	if got, want := Name("ingress/shop/web"), "ingress-shop-web-7797490f2d"; got != want {
		t.Errorf("the name is %s, want %s", got, want)
	}
	long := "ingress/shop/" + strings.Repeat("a", 240)
	for _, pair := range [][2]string{{"ingress/a-b/c", "ingress/a/b-c"}, {long + "1", long + "2"}} {
		if a, b := Name(pair[0]), Name(pair[1]); a == b || len(a) > 120 {
			t.Errorf("%s and %s", a, b)
		}
	}
}

func TestTheListOfGoneNodesIsBounded(t *testing.T) {
	set, err := Open(t.Context(), Config{ForgetAfter: time.Hour}, node.Config{StateDir: t.TempDir()}, func() {})
	if err != nil {
		t.Fatal(err)
	}
	now := time.Now()
	err = set.Update(func(entries map[string]Entry) {
		entries["here"] = Entry{}
		for i := range maxGone + 1 {
			entries[fmt.Sprint(i)] = Entry{GoneSince: now.Add(-time.Duration(i+1) * time.Millisecond)}
		}
	})
	if err := errors.Join(err, set.Close()); err != nil {
		t.Fatal(err)
	}
	deadlines := set.Deadlines()
	maps.DeleteFunc(deadlines, func(_ string, at time.Time) bool { return at.After(now) })
	if due := slices.Collect(maps.Keys(deadlines)); !slices.Equal(due, []string{fmt.Sprint(maxGone)}) {
		t.Errorf("%v are due, want only the oldest", due)
	}
}
