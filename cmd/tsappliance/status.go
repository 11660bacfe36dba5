package main

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

const defaultAdminAddr = ":9002"

type statusCommand struct {
	AdminAddr string `default:":9002" env:"TSAPPLIANCE_ADMIN_ADDR" help:"The appliance's admin address."`
	Node      string `placeholder:"NAME" help:"With --node-per-object, show all about one node. Give its hostname, or KIND/NAMESPACE/NAME."`
	Output    string `short:"o" default:"table" enum:"table,json" help:"table or json."`
}

func (c *statusCommand) Run() error {
	if err := checkListenAddr("--admin-addr", c.AdminAddr); err != nil {
		return err
	}
	status, err := fetchStatus(c.AdminAddr, c.AdminAddr == defaultAdminAddr)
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
	encoder := json.NewEncoder(os.Stdout)
	encoder.SetIndent("", "  ")
	encoder.SetEscapeHTML(false)
	return encoder.Encode(value)
}

// fetchStatus may try a sidecar's socket first. The usual port may then be the pod's own.
func fetchStatus(addr string, trySidecar bool) (status exposure.Status, err error) {
	host, port, _ := net.SplitHostPort(addr)
	if ip, err := netip.ParseAddr(host); host == "" || err == nil && ip.IsUnspecified() {
		addr = net.JoinHostPort("127.0.0.1", port)
	}
	client := &http.Client{Timeout: 5 * time.Second, Transport: &http.Transport{ // no proxy
		DialContext: func(ctx context.Context, network, addr string) (net.Conn, error) {
			if trySidecar && sidecarSocket() != "" {
				if conn, err := new(net.Dialer).DialContext(ctx, "unix", sidecarSocket()); err == nil {
					return conn, nil
				}
			}
			return new(net.Dialer).DialContext(ctx, network, addr)
		},
	}}
	resp, err := client.Get("http://" + addr + "/status")
	if err != nil {
		return status, fmt.Errorf("no appliance answers: %w; start one, or give its --admin-addr", err)
	}
	defer resp.Body.Close()
	if resp.StatusCode == http.StatusForbidden {
		return status, fmt.Errorf("%s gives its status on loopback only; run this beside it, with an --admin-addr that includes loopback", addr)
	}
	if err := json.NewDecoder(io.LimitReader(resp.Body, 64<<20)).Decode(&status); err != nil || resp.StatusCode != http.StatusOK {
		return status, fmt.Errorf("%s is not an appliance's admin port (%s); give its --admin-addr", addr, resp.Status)
	}
	return status, nil
}

func printStatus(out io.Writer, s exposure.Status) error {
	w := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	fmt.Fprintf(w, "Node:\t%s\nAddresses:\t%s\nEngine:\t%s\nReady:\t%s\n",
		cmp.Or(s.FQDN, s.Hostname), cmp.Or(joinAddrs(s.Addresses), "none"), strings.TrimSpace(s.Engine+" "+s.Firewall), yesOrNo(s.Ready))
	if s.Leader != nil {
		fmt.Fprintf(w, "Leader:\t%s\n", yesOrNo(*s.Leader))
	}
	if len(s.VIPs) > 0 {
		fmt.Fprint(w, "\nVIP\tADDRESSES\tSTATE\n")
		for _, v := range s.VIPs {
			fmt.Fprintf(w, "%s\t%s\t%s\n", cmp.Or(v.FQDN, v.Name.String()), cmp.Or(joinAddrs(v.Addresses), "-"), v.State)
		}
	}
	if len(s.Exposures) > 0 {
		fmt.Fprint(w, "\nFRONTEND\tBACKEND\tSTATE\n")
		for _, e := range s.Exposures {
			fmt.Fprintf(w, "%s\t%s\t%s\n", e.FullFrontend(), cmp.Or(e.Destination(), "-"), e.State)
		}
	}
	if len(s.Peers) > 0 {
		fmt.Fprint(w, "\nPEER\tADDRESS\tPATH\tRECEIVED\tSENT\n")
		for _, p := range s.Peers {
			fmt.Fprintf(w, "%s\t%s\t%s %s\t%d\t%d\n", p.Name, joinAddrs(p.Addresses[:min(1, len(p.Addresses))]), p.Path, p.Via, p.RxBytes, p.TxBytes)
		}
	}
	if err := w.Flush(); err != nil {
		return err
	}
	printProblems(out, s.Problems)
	return nil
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
		fmt.Fprintf(out, "\n%s\n  %s\n  Cure: %s\n", title, p.Message, p.Cure)
	}
}

func joinAddrs(addrs []netip.Addr) string {
	texts := make([]string, len(addrs))
	for i, addr := range addrs {
		texts[i] = addr.String()
	}
	return strings.Join(texts, ", ")
}
