//go:build linux

package e2e

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"tailscale.com/tailcfg"

	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

// The opcodes and sizes of RFC 1350.
const (
	tftpRead, tftpWrite, tftpData, tftpAck = 1, 2, 3, 4
	tftpPort, tftpBlock, tftpHeader        = 69, 512, 4
)

// tftpServer has one file, which a write replaces. Each transfer gets a port of its own.
type tftpServer struct {
	mu   sync.Mutex
	file []byte
}

func serveTFTP(t *testing.T, h *lab.Host) {
	server := new(tftpServer)
	var wg sync.WaitGroup
	t.Cleanup(wg.Wait)
	requests := h.ListenUDP(t, tftpPort)
	wg.Go(func() {
		buf := make([]byte, tftpBlock)
		for {
			n, from, err := requests.ReadFromUDPAddrPort(buf)
			if err != nil {
				return
			}
			opcode := binary.BigEndian.Uint16(buf)
			if opcode != tftpRead && opcode != tftpWrite {
				t.Errorf("port %d got %q, which belongs to a transfer", tftpPort, buf[:n])
				continue
			}
			conn, err := h.DialContext(t.Context(), "udp", at(from.Addr().Unmap(), from.Port()).String())
			if err != nil {
				t.Errorf("open a transfer's port: %v", err)
				return
			}
			// The port stays open after its transfer, as that of a server that dallies does.
			context.AfterFunc(t.Context(), func() { _ = conn.Close() })
			if opcode == tftpRead {
				wg.Go(func() { server.send(conn) })
			} else {
				wg.Go(func() { server.receive(conn) })
			}
		}
	})
}

func tftpMessage(opcode, block uint16, data []byte) []byte {
	return append(binary.BigEndian.AppendUint16(binary.BigEndian.AppendUint16(nil, opcode), block), data...)
}

// exchange sends a message, and returns the data of the first answer that starts with want.
func exchange(conn net.Conn, message, want []byte) ([]byte, error) {
	_, err := conn.Write(message)
	buf := make([]byte, tftpHeader+tftpBlock)
	for err == nil {
		var n int
		n, err = conn.Read(buf)
		if bytes.HasPrefix(buf[:n], want) {
			return buf[len(want):n], nil
		}
	}
	return nil, err
}

// send and receive leave it to the client to notice a transfer that fails.
func (s *tftpServer) send(conn net.Conn) {
	s.mu.Lock()
	rest := s.file
	s.mu.Unlock()
	for block := uint16(1); ; block++ {
		data := rest[:min(len(rest), tftpBlock)]
		rest = rest[len(data):]
		_, err := exchange(conn, tftpMessage(tftpData, block, data), tftpMessage(tftpAck, block, nil))
		if err != nil || len(data) < tftpBlock {
			return
		}
	}
}

func (s *tftpServer) receive(conn net.Conn) {
	var file []byte
	for block := uint16(1); ; block++ {
		data, err := exchange(conn, tftpMessage(tftpAck, block-1, nil), tftpMessage(tftpData, block, nil))
		if err != nil {
			return
		}
		file = append(file, data...)
		if len(data) < tftpBlock {
			s.mu.Lock()
			s.file = file
			s.mu.Unlock()
			_, _ = conn.Write(tftpMessage(tftpAck, block, nil))
			return
		}
	}
}

// allowOnlyPort replaces the access rules, at both ends, with one that grants a single port.
func (s *site) allowOnlyPort(t *testing.T, a *lab.Appliance, port uint16) {
	t.Helper()
	serveName(t, s.backend, 80, "backend")
	waitName(t, s.client, at(a.Node4, 80), "backend")
	waitSettled(t, a)
	rules := []tailcfg.FilterRule{{
		SrcIPs:   []string{"*"},
		DstPorts: []tailcfg.NetPortRange{{IP: "*", Ports: tailcfg.PortRange{First: port, Last: port}}},
	}}
	for _, name := range []string{a.Name, s.client.Name} {
		if !s.Tailnet.Control.AddRawMapResponse(s.Tailnet.Node(name).Key, &tailcfg.MapResponse{PacketFilter: rules}) {
			t.Fatalf("%s is not connected", name)
		}
	}
	lab.WaitFor(t, "the appliance to have the rule", func() error {
		ctx, cancel := context.WithTimeout(t.Context(), silence)
		defer cancel()
		if _, err := askName(ctx, s.client, "tcp", at(a.Node4, 80)); err == nil {
			return errors.New("port 80 still answers")
		}
		return nil
	})
	lab.WaitFor(t, "the client to have the rule", func() error {
		netmap := s.client.Tailscale(t, "debug", "netmap")
		netmap.WantExit(t, 0)
		if !strings.Contains(netmap.Stdout.String(), fmt.Sprintf(`"Last": %d`, port)) {
			return errors.New("it is not in the client's netmap")
		}
		return nil
	})
}

func testTFTP(t *testing.T, e lab.Engine) {
	s := newSiteFor(t, e)
	named := s.Backend(t)
	serveTFTP(t, s.backend)
	serveTFTP(t, named)
	a := s.dnat(t, "--route", lab.LAN.String())
	waitRouted(t, s.client, s.backend.IPv4)
	onePort := s.PodFor(t, e).Run(t, "--udp", "69="+at(named.IPv4, tftpPort).String())
	s.client.Reach(t, onePort)
	s.allowOnlyPort(t, a, tftpPort)

	for name, addr := range map[string]netip.Addr{
		"dnat": a.Node4, "dnat from IPv6": a.Node6, "route": s.backend.IPv4, "one port": onePort.Node4,
	} {
		t.Run(name, func(t *testing.T) {
			file, path := lab.Random(20*tftpBlock+7), filepath.Join(t.TempDir(), "file")
			lab.Must(t, "write the file", os.WriteFile(path, file, 0o600))
			url := fmt.Sprintf("tftp://%s/file", at(addr, tftpPort))
			curl := []string{"--silent", "--show-error", "--noproxy", "*", "--globoff", "--max-time", "10", url}
			s.client.Command(t, "curl", append(curl, "--upload-file", path)...)
			if got := s.client.Command(t, "curl", curl...); got != string(file) {
				t.Fatalf("read %d bytes that are not the %d written", len(got), len(file))
			}

			socket := s.client.Dial(t, "udp", at(addr, tftpPort))
			for range 2 {
				if got := readTFTP(t, socket); !bytes.Equal(got, file) {
					t.Fatalf("one socket read %d bytes that are not the %d written", len(got), len(file))
				}
			}
		})
	}
}

func readTFTP(t *testing.T, conn net.Conn) (file []byte) {
	t.Helper()
	lab.Must(t, "set a deadline", conn.SetDeadline(time.Now().Add(lab.Patience)))
	message := []byte("\x00\x01file\x00octet\x00")
	for block := uint16(1); ; block++ {
		data, err := exchange(conn, message, tftpMessage(tftpData, block, nil))
		lab.Must(t, "read a block", err)
		file = append(file, data...)
		message = tftpMessage(tftpAck, block, nil)
		if len(data) < tftpBlock {
			_, err := conn.Write(message)
			lab.Must(t, "acknowledge the last block", err)
			return file
		}
	}
}
