package appliance

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/zap"
	api "tailscale.com/client/tailscale/v2"
	"tailscale.com/tailcfg"
	"tailscale.com/tstest/integration/testcontrol"
	"tailscale.com/types/key"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/tailnet/node"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

const (
	authKey      = "tskey-auth-minted"
	clientSecret = "tskey-client-hush"
)

func requireKey(c *testcontrol.Server) { c.RequireAuthKey = authKey }

// keyAPI stands in for the part of Tailscale's API that mints keys and deletes devices.
type keyAPI struct {
	url, clientID string
	deleted       atomic.Value
	down          atomic.Bool
	minted        atomic.Int32
}

func startKeyAPI(t *testing.T) *keyAPI {
	k := &keyAPI{clientID: "id"}
	mux := http.NewServeMux()
	mux.HandleFunc("POST /api/v2/oauth/token", func(w http.ResponseWriter, r *http.Request) {
		if id, secret, _ := r.BasicAuth(); k.down.Load() || id != k.clientID || secret != clientSecret {
			http.Error(w, "cannot check "+clientSecret, http.StatusBadGateway)
			return
		}
		w.Header().Set("Content-Type", "application/json")
		fmt.Fprint(w, `{"access_token":"token","token_type":"Bearer","expires_in":3600}`)
	})
	mux.HandleFunc("POST /api/v2/tailnet/-/keys", func(w http.ResponseWriter, r *http.Request) {
		if k.down.Load() {
			http.Error(w, "down", http.StatusBadGateway)
			return
		}
		var req api.CreateKeyRequest
		err := json.NewDecoder(r.Body).Decode(&req)
		create := req.Capabilities.Devices.Create
		if err != nil || r.Header.Get("Authorization") != "Bearer token" || !slices.Equal(create.Tags, []string{"tag:k8s"}) ||
			create.Reusable || create.Ephemeral || !create.Preauthorized {
			t.Errorf("key request %+v: %v", req, err)
		}
		k.minted.Add(1)
		fmt.Fprintf(w, `{"key":%q}`, authKey)
	})
	mux.HandleFunc("DELETE /api/v2/device/{id}", func(w http.ResponseWriter, r *http.Request) {
		k.deleted.Store(r.PathValue("id"))
		http.Error(w, `{"message":"not found"}`, http.StatusNotFound)
	})
	server := httptest.NewServer(mux)
	t.Cleanup(server.Close)
	k.url = server.URL
	return k
}

func (k *keyAPI) use(cfg *Config) {
	cfg.Placement.Tags = []string{"tag:k8s"}
	cfg.Node.Credentials = node.Credentials{ClientID: "id", ClientSecret: node.Secret(clientSecret + "?baseURL=" + k.url)}
}

func TestOAuthClientIsUsedOnlyForALogin(t *testing.T) {
	t.Parallel()
	keys := startKeyAPI(t)
	cfg := configFor(t, startTailnet(t, tailnet.Options{}))
	keys.use(&cfg)

	keys.down.Store(true)
	first := start(t, cfg)
	if p := first.awaitProblem(exposure.LoginFailed); !strings.Contains(p.Message, "cannot check [redacted]") {
		t.Errorf("the problem says %q", p.Message)
	}
	keys.down.Store(false)
	addr := first.awaitReady()
	must(t, first.stop())
	for _, entry := range first.logs.All() {
		if line := fmt.Sprint(entry.Message, entry.ContextMap()); strings.Contains(line, clientSecret) || strings.Contains(line, authKey) {
			t.Errorf("a secret was logged: %s", line)
		}
	}

	keys.down.Store(true)
	if got := start(t, cfg).awaitReady(); got != addr || keys.minted.Load() != 1 {
		t.Errorf("after a restart: address %s, want %s; %d keys minted, want 1", got, addr, keys.minted.Load())
	}
}

func TestRejectedKeyIsReadAgain(t *testing.T) {
	t.Parallel()
	cfg := configFor(t, startTailnet(t, tailnet.Options{Configure: requireKey}))
	file := filepath.Join(t.TempDir(), "key")
	must(t, os.WriteFile(file, []byte("tskey-auth-wrong"), 0o600))
	cfg.Node.Credentials.AuthKey = node.Secret("file:" + file)
	r := start(t, cfg)
	r.awaitProblem(exposure.LoginFailed)
	must(t, os.WriteFile(file, []byte("\ufeff"+authKey+"\r\n"), 0o600))
	r.awaitReady()
	if p, ok := r.problem(exposure.LoginFailed); ok {
		t.Errorf("still reported: %s", p)
	}
}

func expire(network *tailnet.Tailnet) {
	n := network.Node(exposure.DefaultHostname)
	n.KeyExpiry = time.Date(2000, 1, 1, 0, 0, 0, 0, time.UTC)
	network.Control.UpdateNode(n)
}

func TestLoginURLIsShownAtFirstAndAfterExpiry(t *testing.T) {
	t.Parallel()
	network := startTailnet(t, tailnet.Options{Configure: func(c *testcontrol.Server) { c.RequireAuth = true }})
	r := start(t, configFor(t, network))
	p := r.awaitProblem(exposure.NeedsLogin)
	if code, body := r.adminPage("/readyz", "public.example"); code != http.StatusServiceUnavailable || strings.Contains(body, "/auth/") {
		t.Errorf("/readyz gave a stranger %d %q", code, body)
	}
	if !network.Control.CompleteAuth(p.Message) {
		t.Fatalf("%q holds no login URL", p.Message)
	}
	r.awaitReady()
	expire(network)
	if again := r.awaitProblem(exposure.NeedsLogin); again == p || r.fleet.snapshot().Ready {
		t.Errorf("after expiry: %s, ready %v", again, r.fleet.snapshot().Ready)
	}
}

func TestStateThatCannotBeUsedIsLeftAlone(t *testing.T) {
	t.Parallel()
	cfg := configFor(t, startTailnet(t, tailnet.Options{}))
	file := filepath.Join(cfg.Node.StateDir, "tailscaled.state")
	must(t, os.WriteFile(file, []byte("{torn"), 0o600))
	a, err := New(cfg)
	must(t, err)
	err = a.Run(t.Context())
	if left, _ := os.ReadFile(file); err == nil || !strings.Contains(err.Error(), "restore the file") || string(left) != "{torn" {
		t.Errorf("Run = %v, and the file holds %q", err, left)
	}
}

func TestChangedTagsDoNotCostTheIdentity(t *testing.T) {
	t.Parallel()
	network := startTailnet(t, tailnet.Options{})
	cfg := configFor(t, network)
	cfg.Placement.Tags = []string{"tag:a"}
	first := start(t, cfg)
	addr := first.awaitReady()
	must(t, first.stop())

	cfg.Placement.Tags = []string{"tag:b"}
	second := start(t, cfg)
	second.awaitProblem(exposure.TagsDiffer)
	if got := second.awaitReady(); got != addr || !network.Node(exposure.DefaultHostname).KeyExpiry.IsZero() {
		t.Errorf("it came back as %s, want %s with its key intact", got, addr)
	}
}

// forget deletes a node, for which the control server has no call.
func forget(network *tailnet.Tailnet, n *tailcfg.Node) {
	server := reflect.ValueOf(network.Control).Elem()
	mu := (*sync.Mutex)(server.FieldByName("mu").Addr().UnsafePointer())
	mu.Lock()
	delete(*(*map[key.NodePublic]*tailcfg.Node)(server.FieldByName("nodes").Addr().UnsafePointer()), n.Key)
	defer mu.Unlock()
	select { // its stream ends once it is woken
	case (*(*map[tailcfg.NodeID]chan int)(server.FieldByName("updates").Addr().UnsafePointer()))[n.ID] <- 0:
	default:
	}
}

func TestDeletedNodeLogsInAgain(t *testing.T) {
	t.Parallel()
	network := startTailnet(t, tailnet.Options{Configure: requireKey})
	keys := startKeyAPI(t)
	cfg := configFor(t, network)
	keys.use(&cfg)
	r := start(t, cfg)
	r.awaitReady()
	eventually(t, "the node has settled", func() bool { return network.Node(exposure.DefaultHostname).HomeDERP != 0 })

	keys.down.Store(true)
	forget(network, network.Node(exposure.DefaultHostname))
	r.awaitProblem(exposure.LoginFailed)
	if r.fleet.snapshot().Ready {
		t.Error("a deleted node is ready")
	}
	keys.down.Store(false)
	r.awaitReady()
	if now := network.Node(exposure.DefaultHostname); now == nil || keys.minted.Load() != 2 {
		t.Errorf("it is ready as %v, after %d keys", now, keys.minted.Load())
	}
}

func TestExpiredNodeLogsInAgain(t *testing.T) {
	t.Parallel()
	var control *testcontrol.Server
	var expired atomic.Pointer[key.NodePublic]
	network := startTailnet(t, tailnet.Options{Configure: func(c *testcontrol.Server) {
		// This control server passes an old key's expiry on to its successor.
		control, c.HoldMapRequest = c, func(req *tailcfg.MapRequest) func() {
			if old, n := expired.Load(), control.Node(req.NodeKey); old != nil && n != nil && n.Key != *old && !n.KeyExpiry.IsZero() {
				n.KeyExpiry = time.Time{}
				control.UpdateNode(n)
			}
			return nil
		}
	}})
	keys := startKeyAPI(t)
	cfg := configFor(t, network)
	keys.use(&cfg)
	r := start(t, cfg)
	addr := r.awaitReady()
	keys.down.Store(true)
	expired.Store(&network.Node(exposure.DefaultHostname).Key)
	expire(network)
	r.awaitProblem(exposure.LoginFailed)
	keys.down.Store(false)
	if got := r.awaitReady(); got != addr {
		t.Errorf("it came back as %s, want %s", got, addr)
	}
}

func TestRemoveCountsGoneAsDone(t *testing.T) {
	t.Parallel()
	network, keys := startTailnet(t, tailnet.Options{}), startKeyAPI(t)
	cfg := configFor(t, network)
	keys.use(&cfg)
	r := start(t, cfg)
	r.awaitReady()
	must(t, r.stop())
	for range 2 {
		must(t, node.Remove(t.Context(), cfg.Node, zap.NewNop()))
	}
	_, err := os.Stat(filepath.Join(cfg.Node.StateDir, "tailscaled.state"))
	if want := string(network.Node(exposure.DefaultHostname).StableID); keys.deleted.Load() != want || err == nil {
		t.Errorf("deleted %v, want %s; the state file: %v", keys.deleted.Load(), want, err)
	}
}

func TestOAuthSecretAsAuthKeyWaitsForTags(t *testing.T) {
	t.Parallel()
	keys := startKeyAPI(t)
	keys.clientID = "some-client-id"
	cfg := configFor(t, startTailnet(t, tailnet.Options{Configure: requireKey}))
	cfg.Node.Credentials.AuthKey = node.Secret(clientSecret + "?baseURL=" + keys.url)
	specs := make(chan exposure.Spec, 1)
	cfg.Sources = []Source{fromChannel(specs)}
	specs <- exposure.Spec{Node: exposure.Node{Provisional: true, DefaultTags: []string{"tag:default"}}}
	r := start(t, cfg)
	eventually(t, "it waits for tags", func() bool {
		p, _ := r.problem(exposure.Starting)
		return strings.Contains(p.Message, "which tags")
	})
	specs <- exposure.Spec{Node: exposure.Node{Tags: []string{"tag:k8s"}}}
	r.awaitReady()
	if text := fmt.Sprintf("%v %+v %#v %s", r.Appliance, r.Appliance, r.Appliance, r.Appliance); strings.Contains(text, clientSecret) {
		t.Error("the appliance prints its credentials")
	}
}

func TestOutageIsNoDeletion(t *testing.T) {
	t.Parallel()
	network, keys := startTailnet(t, tailnet.Options{}), startKeyAPI(t)
	cfg := configFor(t, network)
	keys.use(&cfg)
	r := start(t, cfg)
	addr := r.awaitReady()
	network.ControlGate.SetShut(true)
	r.awaitProblem(exposure.ControlUnreachable) // by when a check has been due
	if !r.fleet.snapshot().Ready {
		t.Error("it is not ready")
	}
	network.ControlGate.SetShut(false)
	r.awaitWell()
	r.wantNever(exposure.NeedsLogin, exposure.LoginFailed, exposure.TailnetWarning)
	if got := r.awaitReady(); got != addr || keys.minted.Load() != 1 {
		t.Errorf("it is %s after %d keys, want %s after one", got, keys.minted.Load(), addr)
	}
}
