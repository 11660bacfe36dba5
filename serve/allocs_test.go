//go:build !race

package serve

import (
	"cmp"
	"testing"
)

// Most of these are net/http's, for parsing the request and the answer.
func TestARequestAllocatesLittle(t *testing.T) {
	const most = 30
	answer := []byte("HTTP/1.1 200 OK\r\nDate: then\r\nContent-Type: a/b\r\nContent-Length: 2\r\n\r\nok")
	r := newRig(t, func(o *Options) { o.Logger = nil })
	b, client := newRawBackend(r), r.dial(viaTailnet)
	request, buf := []byte("GET / HTTP/1.1\r\nHost: web\r\nAccept: */*\r\n\r\n"), make([]byte, 4096)
	client.send(string(request))
	server, _ := b.accept()
	allocations := testing.AllocsPerRun(500, func() {
		_, sendErr := server.Write(answer)
		_, answerErr := client.Read(buf)
		_, askErr := client.Write(request)
		_, requestErr := server.Read(buf)
		must(t, cmp.Or(sendErr, answerErr, askErr, requestErr))
	})
	t.Log(allocations, "allocations for each request")
	if allocations > most {
		t.Errorf("that is more than %d", most)
	}
}
