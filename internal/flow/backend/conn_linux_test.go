package backend

import (
	"context"
	"errors"
	"io"
	"syscall"
	"testing"
	"time"
)

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestPausedBackendIsKept(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct{ halfClosed, dropping bool }{
		"open": {}, "half closed": {halfClosed: true}, "dropping what it had offered to take": {dropping: true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			const timeout, size = time.Second, 2 << 20
			near, far := connect(t, &Dialer{PeerTimeout: timeout})
			if c.halfClosed {
				must(t, far.CloseWrite())
			}
			if c.dropping {
				transfer(t, near, far, 16<<20)
				must(t, far.SetReadBuffer(4096))
			}
			sent := make(chan error, 1)
			go func() {
				_, err := near.Write(make([]byte, size))
				sent <- err
			}()
			waitFor(t, "the write to begin", near.Pending)
			// By now the kernel's probes are further apart than the timeout.
			pause, cancel := context.WithTimeout(t.Context(), 5*timeout)
			defer cancel()
			near.Flush(pause)
			if pause.Err() == nil {
				t.Fatal("the connection ended, or Flush returned, while the backend was paused")
			}
			if c.dropping {
				return // the kernel's next retransmission may be a long way off
			}
			_, err := io.ReadFull(far, make([]byte, size))
			must(t, errors.Join(err, <-sent))
		})
	}
}

func TestForgottenOnlyAfterTheKeepAliveIdleTime(t *testing.T) {
	t.Parallel()
	near, far := connect(t, &Dialer{PeerTimeout: 2 * time.Second})
	waitFor(t, "the idle time", near.Forgotten)
	transfer(t, far, near, 1)
	if near.Forgotten() {
		t.Error("forgotten just after data")
	}
}

func TestResetThatAWriteMetIsNoEOF(t *testing.T) {
	near, far := connect(t, &Dialer{})
	must(t, errors.Join(far.SetLinger(0), far.Close()))
	waitFor(t, "a write to fail", func() bool {
		_, err := near.Write([]byte{1})
		return err != nil
	})
	if _, err := near.Read(make([]byte, 1)); !errors.Is(err, syscall.ECONNRESET) {
		t.Errorf("read: %v", err)
	}
}

func TestFinishDeliversToAPeerThatKeepsTalking(t *testing.T) {
	t.Parallel()
	near, far := connect(t, &Dialer{})
	fill(near)
	finished := make(chan struct{})
	go func() {
		defer close(finished)
		near.Finish(t.Context())
	}()
	_, err := far.Write(make([]byte, 1<<20)) // more than the buffer takes
	must(t, err)
	waitFor(t, "the talk to be taken", func() bool { return socketOf(t, far).queued(sending) == 0 })
	_, err = io.Copy(io.Discard, far)
	must(t, err)
	<-finished
}

func socketOf(t *testing.T, conn syscall.Conn) socket {
	raw, err := conn.SyscallConn()
	must(t, err)
	return socket{raw}
}
