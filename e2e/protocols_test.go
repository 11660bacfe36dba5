//go:build linux

package e2e

import (
	"bytes"
	"context"
	"crypto/tls"
	"fmt"
	"net"
	"net/http"
	"slices"
	"sync"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/tsappliance/tsappliance/internal/testing/lab"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

func TestWebProtocols(t *testing.T) {
	s := newWebSite(t, tailnet.Options{})
	s.usePebble(t, longLife)
	service := serveHealth(t, s.backend)
	a := s.serve(t, ingress{
		name: "web", annotations: "tailscale.com/http-endpoint: enabled", tls: nodeTLS,
		paths: []string{"/"}, grpcPaths: []string{"/grpc.health.v1.Health"},
	}.yaml())
	waitSettled(t, a)

	for _, port := range []struct {
		number, url string
		creds       credentials.TransportCredentials
	}{
		{"80", s.plain, insecure.NewCredentials()},
		{"443", s.secure, credentials.NewTLS(&tls.Config{RootCAs: s.roots})},
	} {
		for _, proto := range []string{http1, http2} {
			t.Run(port.number+" "+proto, func(t *testing.T) {
				b := s.browser(t, a, proto)
				t.Run("request", func(t *testing.T) { checkRequest(t, b, port.url, s.fqdn, proto) })
				t.Run("events", func(t *testing.T) {
					stream := b.openEvents(t, s.app, port.url+"/")
					stream.pass(t, "again")
					stream.finish(t)
				})
				t.Run("large bodies", func(t *testing.T) { checkLargeBodies(t, b, port.url) })
			})
		}
		t.Run(port.number+" WebSocket", func(t *testing.T) {
			ws := s.browser(t, a, http1).openWebSocket(t, port.url+"/")
			ws.echo(t, string(lab.Random(30000)))
			ws.close(t)
		})
		t.Run(port.number+" gRPC", func(t *testing.T) {
			conn, err := grpc.NewClient("passthrough:///"+net.JoinHostPort(s.fqdn, port.number),
				grpc.WithTransportCredentials(port.creds),
				grpc.WithContextDialer(func(ctx context.Context, addr string) (net.Conn, error) { return s.dialer(a)(ctx, "tcp", addr) }))
			lab.Must(t, "make a client", err)
			t.Cleanup(func() { lab.Must(t, "close the client", conn.Close()) })
			client := healthpb.NewHealthClient(conn)
			t.Run("unary", func(t *testing.T) { checkUnary(t, client) })
			t.Run("streaming", func(t *testing.T) { checkStreaming(t, client, service) })
		})
	}
}

func checkRequest(t *testing.T, b *browser, url, host, proto string) {
	const target = "/a%20b/%7Ec?x=1;y=%2f&x="
	if got := b.get(t, url+"/", http.StatusOK); got.proto != proto {
		t.Errorf("the answer came over %s", got.proto)
	}
	if got := b.seen(t, url+target); got.Host != host || got.Target != target {
		t.Errorf("the backend saw %s %s, want %s %s", got.Host, got.Target, host, target)
	}
}

func checkLargeBodies(t *testing.T, b *browser, url string) {
	want, err := checksum(large())
	lab.Must(t, "sum the body", err)
	up, err := b.try(b.request(t, http.MethodPut, url+"/?upload", large()))
	if err != nil || string(up.body) != want {
		t.Errorf("uploaded %q, %v; want %s", up.body, err, want)
	}
	down, err := checksum(bytes.NewReader(b.get(t, url+"/?download", http.StatusOK).body))
	if err != nil || down != want {
		t.Errorf("downloaded %s, %v; want %s", down, err, want)
	}
}

// healthService is the standard one, with trailers, and streams that end.
type healthService struct {
	*health.Server
	// updates feeds the open Watch, which fails after NOT_SERVING.
	updates chan healthpb.HealthCheckResponse_ServingStatus
}

const trailerName, trailerValue = "served-by", "the backend"

func serveHealth(t *testing.T, h *lab.Host) *healthService {
	t.Helper()
	service := &healthService{health.NewServer(), make(chan healthpb.HealthCheckResponse_ServingStatus, 1)}
	srv, ln := grpc.NewServer(), h.ListenTCP(t, grpcPort)
	healthpb.RegisterHealthServer(srv, service)
	var wg sync.WaitGroup
	wg.Go(func() { _ = srv.Serve(ln) }) // ends with Stop
	t.Cleanup(func() {
		srv.Stop()
		wg.Wait()
	})
	return service
}

func (h *healthService) Check(ctx context.Context, req *healthpb.HealthCheckRequest) (*healthpb.HealthCheckResponse, error) {
	if err := grpc.SetTrailer(ctx, metadata.Pairs(trailerName, trailerValue)); err != nil {
		return nil, err
	}
	return h.Server.Check(ctx, req)
}

func (h *healthService) Watch(_ *healthpb.HealthCheckRequest, stream healthpb.Health_WatchServer) error {
	stream.SetTrailer(metadata.Pairs(trailerName, trailerValue))
	for {
		select {
		case update := <-h.updates:
			if err := stream.Send(&healthpb.HealthCheckResponse{Status: update}); err != nil {
				return err
			}
			if update == healthpb.HealthCheckResponse_NOT_SERVING {
				return status.Error(codes.Aborted, "going away")
			}
		case <-stream.Context().Done():
			return stream.Context().Err()
		}
	}
}

func checkUnary(t *testing.T, client healthpb.HealthClient) {
	var trailer metadata.MD
	got, err := client.Check(patiently(t), &healthpb.HealthCheckRequest{}, grpc.Trailer(&trailer))
	lab.Must(t, "a call that succeeds", checkEnd(err, trailer, codes.OK, ""))
	if got.GetStatus() != healthpb.HealthCheckResponse_SERVING {
		t.Errorf("the answer is %v", got)
	}
	// A failure before any message is a response of trailers only.
	trailer = nil
	_, err = client.Check(patiently(t), &healthpb.HealthCheckRequest{Service: "other"}, grpc.Trailer(&trailer))
	lab.Must(t, "a call that fails", checkEnd(err, trailer, codes.NotFound, "unknown service"))
}

func checkStreaming(t *testing.T, client healthpb.HealthClient, service *healthService) {
	stream, err := client.Watch(patiently(t), &healthpb.HealthCheckRequest{})
	lab.Must(t, "watch", err)
	for _, want := range []healthpb.HealthCheckResponse_ServingStatus{healthpb.HealthCheckResponse_SERVING, healthpb.HealthCheckResponse_NOT_SERVING} {
		service.updates <- want
		if got, err := stream.Recv(); err != nil || got.GetStatus() != want {
			t.Fatalf("received %v, %v; want %v", got, err, want)
		}
	}
	_, err = stream.Recv()
	lab.Must(t, "the end of the stream", checkEnd(err, stream.Trailer(), codes.Aborted, "going away"))
}

func checkEnd(err error, trailer metadata.MD, code codes.Code, message string) error {
	got := status.Convert(err)
	if got.Code() != code || got.Message() != message || !slices.Equal(trailer.Get(trailerName), []string{trailerValue}) {
		return fmt.Errorf("got %v %q with trailers %v, want %v %q with %s", got.Code(), got.Message(), trailer, code, message, trailerName)
	}
	return nil
}
