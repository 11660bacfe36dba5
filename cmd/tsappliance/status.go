package main

import (
	"cmp"
	"encoding/json"
	"io"
	"net/http"
	"net/netip"
	"os"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/tsappliance/tsappliance/internal/console"
	"github.com/tsappliance/tsappliance/internal/exposure"
)

type statusCommand struct {
	Admin  adminFlags `embed:""`
	Node   string     `placeholder:"NAME" help:"With --node-per-object, show all about one node. Give its hostname, or KIND/NAMESPACE/NAME."`
	Output string     `short:"o" default:"table" enum:"table,json" help:"table or json."`
}

func (c *statusCommand) Run() error {
	status, err := askAdmin[exposure.Status](c.Admin, http.MethodGet, "/status", nil)
	if err != nil {
		return err
	}
	if c.Node != "" {
		if status, err = statusOfNode(status, c.Node); err != nil {
			return err
		}
	}
	switch {
	case c.Output == "json":
		err = printJSON(status)
	case status.Nodes != nil:
		err = printNodes(os.Stdout, status)
	default:
		err = printStatus(os.Stdout, status)
	}
	if err == nil && !status.Ready {
		return errReported
	}
	return err
}

func printJSON[T exposure.Status | checkReport](value T) error {
	encoder := json.NewEncoder(console.JSON{To: os.Stdout})
	encoder.SetIndent("", "  ")
	encoder.SetEscapeHTML(false)
	return encoder.Encode(value)
}

func printStatus(out io.Writer, s exposure.Status) error {
	w := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	console.Fprintf(w, "Node:\t%s\nAddresses:\t%s\nEngine:\t%s\nReady:\t%s\n",
		cmp.Or(s.FQDN, s.Hostname), cmp.Or(joinAddrs(s.Addresses), "none"), strings.TrimSpace(s.Engine+" "+s.Firewall), yesOrNo(s.Ready))
	for _, pod := range s.Pods {
		console.Fprintf(w, "Pod:\t%s\n", pod.Name)
	}
	if s.Leader != nil {
		console.Fprintf(w, "Leader:\t%s\n", yesOrNo(*s.Leader))
	}
	if len(s.VIPs) > 0 {
		console.Fprintf(w, "\nVIP\tADDRESSES\tSTATE\n")
		for _, v := range s.VIPs {
			console.Fprintf(w, "%s\t%s\t%s\n", cmp.Or(v.FQDN, v.Name.String()), cmp.Or(joinAddrs(v.Addresses), "-"), v.State)
		}
	}
	if len(s.Exposures) > 0 {
		console.Fprintf(w, "\nFRONTEND\tBACKEND\tSTATE\n")
		states := statesOfApps(s)
		for _, e := range s.Exposures {
			state := e.State
			if app := states[e.App]; state == exposure.Serving && len(e.Backends) > 0 && slices.Contains(heardStates, app) {
				state = app
			}
			console.Fprintf(w, "%s\t%s\t%s\n", e.FullFrontend(), cmp.Or(e.Destination(), "-"), describeState(state))
		}
	}
	if len(s.Peers) > 0 {
		console.Fprintf(w, "\nPEER\tADDRESSES\tPATH\tRECEIVED\tSENT\n")
		for _, p := range s.Peers {
			console.Fprintf(w, "%s\t%s\t%s %s\t%d\t%d\n", p.Name, joinAddrs(p.Addresses), p.Path, p.Via, p.RxBytes, p.TxBytes)
		}
	}
	if err := w.Flush(); err != nil {
		return err
	}
	printProblems(out, s.Problems)
	return nil
}

// heardStates are those of an app that only its traffic shows, and so no exposure has by itself.
var heardStates = []exposure.State{exposure.Hanging, exposure.Failing, exposure.NotCalled}

func statesOfApps(s exposure.Status) map[string]exposure.State {
	states := map[string]exposure.State{}
	for _, app := range s.Apps {
		states[app.App] = app.State
	}
	return states
}

func describeState(state exposure.State) string {
	if state == exposure.NotCalled {
		return "serving, not yet called"
	}
	return string(state)
}

func yesOrNo(is bool) string {
	if is {
		return "yes"
	}
	return "no"
}

func printProblems(out io.Writer, problems []exposure.Problem) {
	for _, p := range problems {
		title := strings.TrimSpace(string(p.Reason) + " " + p.Origin.String())
		if p.Warning {
			title = "Warning: " + title
		}
		console.Fprintf(out, "\n%s\n  %s\n  Cure: %s\n", title, p.Message, p.Cure)
	}
}

func joinAddrs(addrs []netip.Addr) string {
	texts := make([]string, len(addrs))
	for i, addr := range addrs {
		texts[i] = addr.String()
	}
	return strings.Join(texts, ", ")
}
