package nodeset

import (
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"go.uber.org/zap"

	"github.com/tsappliance/tsappliance/internal/exposure"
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

func TestAFullListTakesNoMoreAndForgetsNoSooner(t *testing.T) {
	set := open(t, t.TempDir())
	for i := range maxEntries {
		if !set.Enter(fmt.Sprint(i)) {
			t.Fatalf("the list is full at %d", i)
		}
	}
	if set.Enter("more") || !set.Enter("0") {
		t.Error("a full list must take the objects that it has, and no others")
	}
	fates, _, err := set.Review(time.Now(), new(exposure.Fleet))
	must(t, err)
	maps.DeleteFunc(fates, func(_ string, fate Fate) bool { return !fate.Due })
	if len(fates) > 0 {
		t.Errorf("%v are due", fates)
	}
}

func TestADamagedListIsReportedAndLeftAlone(t *testing.T) {
	for _, text := range []string{`{"tsappliance-nodes": "e3`, `{"tsappliance-nodes": "ew=="}`} {
		file := filepath.Join(t.TempDir(), "tailscaled.state")
		must(t, os.WriteFile(file, []byte(text), 0o600))
		set := open(t, filepath.Dir(file))
		before, err := os.ReadFile(file)
		must(t, err)
		set.Enter(web)
		must(t, set.Update(func(map[string]Entry) {}))
		after, err := os.ReadFile(file)
		must(t, err)
		if len(set.Problems()) != 1 || set.ForgetAll(t.Context(), zap.NewNop()) == nil || string(after) != string(before) {
			t.Errorf("%s has the problems %v, and became %s", text, set.Problems(), after)
		}
	}
}
