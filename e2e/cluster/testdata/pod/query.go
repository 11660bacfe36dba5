package main

import (
	"encoding/binary"
	"io"
	"net"
	"time"
)

// query asks a PostgreSQL server that trusts it for its version, and returns the row.
func query(addr string) (string, error) {
	conn, err := net.Dial("tcp", addr)
	if err != nil {
		return "", err
	}
	defer conn.Close()
	framed := func(kind, body string) []byte {
		return append(binary.BigEndian.AppendUint32([]byte(kind), uint32(4+len(body))), body...)
	}
	_ = conn.SetDeadline(time.Now().Add(time.Minute))
	_, err = conn.Write(append(framed("", "\x00\x03\x00\x00user\x00postgres\x00\x00"), framed("Q", "select version()\x00")...))
	for err == nil {
		var head struct {
			Kind byte
			Size uint32
		}
		if err := binary.Read(conn, binary.BigEndian, &head); err != nil {
			return "", err
		}
		body := make([]byte, head.Size-4)
		_, err = io.ReadFull(conn, body)
		if head.Kind == 'D' || head.Kind == 'E' {
			return string(body), err
		}
	}
	return "", err
}
