package lab

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/netip"
	"os/exec"
	"syscall"
	"testing"
)

const driverURL = "http://127.0.0.1:9515"

// Chromium is a headless browser on a host's network, driven by WebDriver.
type Chromium struct {
	client  *http.Client
	session string
}

// Chromium starts one, in which every name but localhost leads to loopback.
func (h *Host) Chromium(t testing.TB) *Chromium {
	t.Helper()
	return h.ChromiumWith(t, nil)
}

// ChromiumWith starts one that has other addresses for some names, and more flags.
func (h *Host) ChromiumWith(t testing.TB, names map[string]netip.Addr, flags ...string) *Chromium {
	t.Helper()
	browser, browserErr := exec.LookPath("chromium")
	driver, driverErr := exec.LookPath("chromedriver")
	Need(t, "Chromium and its driver", errors.Join(browserErr, driverErr))
	// The end of a PID namespace takes all of the browser's processes with it.
	cmd := exec.Command(driver, "--port=9515")
	cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWPID}
	home := shortTempDir(t)
	cmd.Env = []string{"HOME=" + home, "TMPDIR=" + home, "PATH=/usr/bin:/bin"}
	Must(t, "start the driver", h.Do(cmd.Start))
	t.Cleanup(func() {
		Must(t, "stop the driver", cmd.Process.Kill())
		_ = cmd.Wait() // it reports the kill
	})

	c := &Chromium{client: &http.Client{Timeout: 4 * Patience, Transport: &http.Transport{DialContext: h.DialContext, DisableKeepAlives: true}}}
	WaitFor(t, "the driver to listen", func() error {
		_, _, err := h.Get(t.Context(), driverURL+"/status")
		return err
	})
	rules := "--host-resolver-rules="
	for name, addr := range names {
		rules += fmt.Sprintf("MAP %s %s, ", name, addr)
	}
	// Only root has a Host, and Chromium has no sandbox for root.
	args, err := json.Marshal(append(flags,
		"--headless", "--no-sandbox", "--disable-gpu", "--disable-dev-shm-usage", "--no-first-run", "--disable-background-networking",
		"--disable-component-update", "--disable-sync", rules+"MAP * 127.0.0.1, EXCLUDE localhost"))
	Must(t, "list the flags", err)
	c.session = "/" + command[struct{ SessionID string }](t, c, "", fmt.Sprintf(`{"capabilities": {"alwaysMatch": {
		"goog:loggingPrefs": {"browser": "WARNING"}, "goog:chromeOptions": {"binary": %q, "args": %s}
	}}}`, browser, args)).SessionID
	return c
}

// command posts a body in JSON to the session, and returns the answer's value.
func command[T any](t testing.TB, c *Chromium, path, body string) T {
	t.Helper()
	resp, err := c.client.Post(driverURL+"/session"+c.session+path, "application/json", bytes.NewBufferString(body))
	Must(t, "ask the driver", err)
	defer resp.Body.Close()
	var answer struct{ Value json.RawMessage }
	Must(t, "read the driver's answer", json.NewDecoder(resp.Body).Decode(&answer))
	if resp.StatusCode != http.StatusOK {
		t.Fatalf("the driver answered %s with %.500s", path, answer.Value)
	}
	var value T
	Must(t, "decode the driver's answer", json.Unmarshal(answer.Value, &value))
	return value
}

// Open loads a page.
func (c *Chromium) Open(t testing.TB, url string) {
	t.Helper()
	command[json.RawMessage](t, c, "/url", fmt.Sprintf(`{"url": %q}`, url))
}

// Eval returns the value of a JavaScript expression, as text.
func (c *Chromium) Eval(t testing.TB, expression string) string {
	t.Helper()
	return command[string](t, c, "/execute/sync", fmt.Sprintf(`{"script": %q, "args": []}`, "return String("+expression+")"))
}

// Tab is that key, for Type.
const Tab = "\uE004"

// PointAt moves the mouse to the middle of the first element that a selector finds, which must be in view.
func (c *Chromium) PointAt(t testing.TB, selector string) {
	t.Helper()
	element := command[json.RawMessage](t, c, "/element", fmt.Sprintf(`{"using": "css selector", "value": %q}`, selector))
	c.moveMouse(t, fmt.Sprintf(`{"type": "pointerMove", "duration": 0, "origin": %s, "x": 0, "y": 0}`, element))
}

// Press holds the mouse's button down.
func (c *Chromium) Press(t testing.TB) {
	t.Helper()
	c.moveMouse(t, `{"type": "pointerDown", "button": 0}`)
}

// Release lets the mouse's button go.
func (c *Chromium) Release(t testing.TB) {
	t.Helper()
	c.moveMouse(t, `{"type": "pointerUp", "button": 0}`)
}

// Click is PointAt, Press and Release.
func (c *Chromium) Click(t testing.TB, selector string) {
	t.Helper()
	c.PointAt(t, selector)
	c.Press(t)
	c.Release(t)
}

func (c *Chromium) moveMouse(t testing.TB, action string) {
	t.Helper()
	command[json.RawMessage](t, c, "/actions", fmt.Sprintf(`{"actions": [{"type": "pointer", "id": "mouse", "actions": [%s]}]}`, action))
}

// Type presses the key of each character in turn.
func (c *Chromium) Type(t testing.TB, text string) {
	t.Helper()
	for _, key := range text {
		command[json.RawMessage](t, c, "/actions", fmt.Sprintf(`{"actions": [{"type": "key", "id": "keys", "actions": [
			{"type": "keyDown", "value": %[1]q}, {"type": "keyUp", "value": %[1]q}]}]}`, string(key)))
	}
}

// Complaints returns the warnings and errors of the console since the last call.
func (c *Chromium) Complaints(t testing.TB) []struct{ Message string } {
	t.Helper()
	return command[[]struct{ Message string }](t, c, "/se/log", `{"type": "browser"}`)
}

// Resize sets the size of the viewport.
func (c *Chromium) Resize(t testing.TB, width, height int) {
	t.Helper()
	command[json.RawMessage](t, c, "/goog/cdp/execute", fmt.Sprintf(
		`{"cmd": "Emulation.setDeviceMetricsOverride", "params": {"width": %d, "height": %d, "deviceScaleFactor": 1, "mobile": false}}`, width, height))
}

// Screenshot returns the viewport as a PNG.
func (c *Chromium) Screenshot(t testing.TB) []byte {
	t.Helper()
	return command[struct{ Data []byte }](t, c, "/goog/cdp/execute", `{"cmd": "Page.captureScreenshot", "params": {}}`).Data
}
