package page

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

type view struct {
	Version, Taken, Title string
	// Summary counts what there is.
	Summary []string
	State   note
	// Worst is the app whose state that is, unless all is well.
	Worst *appView
	// Problems are those that no app's row has.
	Problems list[problemView]
	Apps     list[*appView]
	Nodes    list[nodeView]
}

func (s Snapshot) view() view {
	parts := append([]Part{s.Part()}, s.Others...)
	byName := s.appViews(parts)
	problems := problemViews(s.Problems)
	general := handOut(problems, byName)
	apps := slices.SortedFunc(maps.Values(byName), compareApps)
	nodes := joinNodes(parts, byName)
	v := view{
		Version: s.Version, Taken: s.Taken.UTC().Format(time.TimeOnly) + " UTC",
		Summary:  []string{countApps(apps), count(len(nodes), "node"), count(len(problems), "problem")},
		Problems: firstOf(general, mostProblems),
		Apps:     firstOf(apps, mostApps),
		Nodes:    worstFirst(nodes, mostNodes, func(n nodeView) health { return n.State.Health }),
	}
	v.State, v.Worst = v.headline(s.Ready)
	v.Title = v.title()
	return v
}

// handOut gives each app its Problems, and returns those that are left.
func handOut(problems []problemView, apps map[string]*appView) (left []problemView) {
	for _, p := range problems {
		if app := apps[p.App()]; app != nil {
			app.problems = append(app.problems, p)
		} else {
			left = append(left, p)
		}
	}
	return left
}

func joinNodes(parts []Part, apps map[string]*appView) (nodes []nodeView) {
	for _, part := range parts {
		nodes = append(nodes, part.Nodes...)
	}
	for i := range nodes {
		nodes[i].followApps(apps)
	}
	slices.SortStableFunc(nodes, func(a, b nodeView) int { return cmp.Compare(a.Object, b.Object) })
	return nodes
}

// countApps gives the number in each state, the worst first.
func countApps(apps []*appView) string {
	inState := map[exposure.State]int{}
	for _, app := range apps {
		inState[app.State]++
	}
	var counts []string
	for _, state := range slices.SortedFunc(maps.Keys(inState), exposure.CompareStates) {
		counts = append(counts, fmt.Sprint(inState[state], " ", stateNote(state).Text))
	}
	if len(counts) == 0 {
		return "0 apps"
	}
	return fmt.Sprintf("%s (%s)", count(len(apps), "app"), strings.Join(counts, ", "))
}

// headline is the state of the worst app, unless something else on the page is worse.
func (v view) headline(isReady bool) (state note, app *appView) {
	rest := note{"ready", good}
	if !isReady {
		rest = note{"not ready", bad}
	}
	if problems := v.Problems.Items; len(problems) > 0 && problems[0].Health == bad {
		rest = note{string(problems[0].Reason), bad}
	}
	if nodes := v.Nodes.Items; len(nodes) > 0 && nodes[0].State.Health == bad {
		rest = worstNote(rest, nodes[0].State)
	}
	if len(v.Apps.Items) == 0 {
		return rest, nil
	}
	app = slices.MinFunc(v.Apps.Items, func(a, b *appView) int { return exposure.CompareStates(a.State, b.State) })
	state = app.Badge()
	switch {
	case rest.Health < state.Health:
		return rest, nil
	case state.Health > doubtful:
		return state, nil
	}
	return state, app
}

// title starts with the state, since a tab shows only the first words.
func (v view) title() string {
	marks := map[health]string{bad: "🔴 ", doubtful: "🟡 "}
	title := marks[v.State.Health] + v.State.Text
	if v.Worst != nil {
		title += ": " + v.Worst.App
	}
	if len(v.Nodes.Items) == 1 {
		title += " - " + v.Nodes.Items[0].Name
	}
	return title + " - tsappliance"
}
