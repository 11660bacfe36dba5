//go:build linux

package e2e

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/tsappliance/tsappliance/internal/testing/lab"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

func topOf(selector string) string {
	return "Math.round(" + element(selector) + ".getBoundingClientRect().top)"
}

func TestPageOf200AppsKeepsTheReadersPlace(t *testing.T) {
	const shownApps = `[...document.querySelectorAll(".app:not([hidden]) h3")].map(h => h.innerText.split("/")[2])`
	s := newWebSite(t, tailnet.Options{})
	docs := make([]string, 200)
	for i := range docs {
		name := fmt.Sprintf("app-%03d", i)
		docs[i] = ingress{name: name, host: name + ".example.com", paths: []string{"/"}}.yaml()
	}
	a := s.serve(t, docs...)
	b := s.browser(t, a, http1)
	tab := openPage(t, s.pod.Host)
	waitEval(t, tab, textOf("#summary"), "200 apps")
	// misspell gives an app a Problem, which makes its row taller, and the worst.
	misspell := func(t *testing.T, i int) {
		t.Helper()
		docs[i] = strings.Replace(docs[i], "{name: app,", fmt.Sprintf("{name: missing-%d,", i), 1)
		s.write(t, docs...)
		waitEval(t, tab, textOf(rowOf(fmt.Sprintf("app-%03d", i))), "there is no Service")
	}

	t.Run("the worst comes first while nothing is in use", func(t *testing.T) {
		misspell(t, 199)
		wantEval(t, tab, textOf(".app h3"), "ingress/default/app-199")
	})
	t.Run("a click outlasts a change above it", func(t *testing.T) {
		row := rowOf("app-005")
		tab.PointAt(t, row+" summary")
		top := tab.Eval(t, topOf(row))
		tab.Press(t)
		misspell(t, 2)
		wantEval(t, tab, topOf(row), top)
		tab.Release(t)
		wantEval(t, tab, element(row+" details")+".open", "true")
	})
	t.Run("a link leads to a row, which keeps its place, selection and focus", func(t *testing.T) {
		row := rowOf("app-100")
		tab.PointAt(t, "h1")
		tab.Open(t, "about:blank")
		tab.Open(t, pageURL+"#app/ingress/default/app-100")
		tab.Type(t, lab.Tab)
		selectText(t, tab, row+" .address")
		top := tab.Eval(t, topOf(row))
		wantEval(t, tab, top+" > 0 && "+top+" < innerHeight", "true")
		b.get(t, "http://app-100.example.com/", http.StatusOK)
		misspell(t, 150)
		waitEval(t, tab, textOf(row), "serving", "1 request", "1 up")
		wantEval(t, tab, topOf(row), top)
		wantEval(t, tab, "getSelection()", "http://app-100.example.com/")
		wantEval(t, tab, "document.activeElement.innerText", "ingress/default/app-100")

		tab.Click(t, "#sort")
		wantEval(t, tab, shownApps+".slice(0, 4)", "app-002,app-150,app-199,app-000")
	})
	t.Run("the filter outlasts a change", func(t *testing.T) {
		tab.Click(t, "#filter")
		tab.Type(t, "APP-19 serving")
		wantEval(t, tab, shownApps+".length", "9")
		misspell(t, 190)
		wantEval(t, tab, shownApps+".length", "8")
		tab.Type(t, " 7.example")
		wantEval(t, tab, shownApps, "app-197")
	})
	tab.Open(t, pageURL)
	checkLayout(t, tab, "200")
}
