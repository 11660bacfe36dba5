package main

import (
	"net/http"
	"net/url"
	"os"
	"strings"

	"github.com/tsappliance/tsappliance/internal/console"
	"github.com/tsappliance/tsappliance/internal/exposure"
)

type forgetCommand struct {
	Admin adminFlags `embed:""`
	Node  string     `arg:"" help:"The node's name, short or full, or one of its objects as KIND/NAMESPACE/NAME."`
}

func (*forgetCommand) Help() string {
	return `It removes the node's device and its state, as --forget-after would in time. A node that serves is left alone.

Examples:

  tsappliance forget shop
  kubectl exec deployment/tsappliance -- tsappliance forget ingress/shop/web`
}

func (c *forgetCommand) Run() error {
	name := strings.TrimSuffix(strings.ToLower(strings.TrimSpace(c.Node)), ".")
	forgotten, err := askAdmin[exposure.Forgotten](c.Admin, http.MethodDelete, "/nodes?name="+url.QueryEscape(name), nil)
	if err != nil {
		return err
	}
	console.Fprintf(os.Stdout, "%s is forgotten.\n", forgotten.Name)
	return nil
}
