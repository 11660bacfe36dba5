// Package packets recognises the messages of RFC 1350, whose server answers each request
// from a new port. Following that port is left to the engines. It keeps no state.
package packets

import "bytes"

// The opcodes that bound the two kinds of message. The last is from RFC 2347.
const (
	opRead, opWrite        = 1, 2
	opData, opOptionsAgree = 3, 6
)

// IsTFTPRequest reports whether a datagram asks to read or write a file.
func IsTFTPRequest(datagram []byte) bool {
	return hasOpcode(datagram, opRead, opWrite) && hasNameAndMode(datagram[2:])
}

// IsTFTPAnswer reports whether a datagram could be a server's first answer to a request.
func IsTFTPAnswer(datagram []byte) bool { return hasOpcode(datagram, opData, opOptionsAgree) }

func hasOpcode(datagram []byte, first, last byte) bool {
	return len(datagram) >= 2 && datagram[0] == 0 && datagram[1] >= first && datagram[1] <= last
}

func hasNameAndMode(fields []byte) bool {
	name, rest, _ := bytes.Cut(fields, []byte{0})
	mode, _, ended := bytes.Cut(rest, []byte{0})
	return len(name) > 0 && ended && (bytes.EqualFold(mode, []byte("octet")) || bytes.EqualFold(mode, []byte("netascii")))
}
