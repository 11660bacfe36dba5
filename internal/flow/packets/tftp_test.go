package packets

import "testing"

func TestKindsOfMessage(t *testing.T) {
	for _, c := range []struct {
		datagram        string
		request, answer bool
	}{
		{"\x00\x01file\x00octet\x00", true, false},
		{"\x00\x02file\x00NetASCII\x00blksize\x001400\x00", true, false},
		{"\x00\x01file\x00octet", false, false},
		{"\x00\x01\x00octet\x00", false, false},
		{"\x00\x01\x01\x00\x00\x01\x00\x00\x00\x00\x00\x00\x05octet\x00", false, false}, // a DNS query with the ID 1
		{"\x00\x03file\x00octet\x00", false, true},
		{"\x00\x06blksize\x001400\x00", false, true},
		{"\x00\x07", false, false},
		{"\x01\x01file\x00octet\x00", false, false},
		{"\x00", false, false},
		{"", false, false},
	} {
		if request, answer := IsTFTPRequest([]byte(c.datagram)), IsTFTPAnswer([]byte(c.datagram)); request != c.request || answer != c.answer {
			t.Errorf("%q: request %v, answer %v", c.datagram, request, answer)
		}
	}
}
