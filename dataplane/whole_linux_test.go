package dataplane

import (
	"bytes"
	"errors"
	"io"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/transport/tcp"
)

// The backend's pod is deleted after its FIN, so that not even a reset comes.
func TestADownloadOutlivesItsBackendsHost(t *testing.T) {
	t.Parallel()
	w := newWire(t, func(l *Limits) { l.PeerTimeout = MinPeerTimeout })
	small := tcpip.TCPReceiveBufferSizeRangeOption{Min: tcp.MinBufferSize, Default: 8 << 10, Max: 8 << 10}
	check(t, w.client.SetTransportProtocolOption(tcp.ProtocolNumber, &small))
	client, server := w.connect()
	payload := randomBytes(30000) // most of it stays in our kernel socket
	_, err := server.Write(payload)
	must(t, errors.Join(err, server.CloseWrite()))
	raw, err := server.SyscallConn()
	must(t, err)
	eventually(t, "the FIN is acknowledged", func() bool {
		var queued int
		must(t, raw.Control(func(fd uintptr) { queued, err = unix.IoctlGetInt(int(fd), unix.SIOCOUTQ) }))
		return err == nil && queued == 0
	})
	dropAll := unix.SockFprog{Len: 1, Filter: &unix.SockFilter{Code: unix.BPF_RET}}
	must(t, raw.Control(func(fd uintptr) {
		err = unix.SetsockoptSockFprog(int(fd), unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, &dropAll)
	}))
	must(t, err)
	for range 2 {
		_, err = client.Write([]byte("ping"))
		must(t, err)
		time.Sleep(MinPeerTimeout) // for the backend to count as dead, which nothing shows
		outlastGrace()
	}
	if got, err := io.ReadAll(client); err != nil || !bytes.Equal(got, payload) {
		t.Errorf("%d of %d bytes arrived: %v", len(got), len(payload), err)
	}
	eventually(t, "the flow ends", func() bool { return w.openFlows() == 0 })
}

func TestAnUrgentByteArrivesInline(t *testing.T) {
	w := newWire(t)
	client, server := w.connect()
	raw, err := server.SyscallConn()
	must(t, err)
	must(t, raw.Control(func(fd uintptr) { err = unix.Send(int(fd), []byte("before!"), unix.MSG_OOB) }))
	must(t, err)
	_, err = io.WriteString(server, "after")
	must(t, errors.Join(err, server.Close()))
	if got, err := io.ReadAll(client); string(got) != "before!after" || err != nil {
		t.Errorf("got %q, %v", got, err)
	}
}
