package group

import "errors"

// Domain returns what a leader last gave to ShareDomain, and whether that is known yet.
func (g *Group) Domain() (encoded []byte, isKnown bool) {
	data, synced := g.shared.read()
	return data[keyDomain], synced
}

// ShareDomain is for the leader. It fails while the shared Secret cannot be written, and the write is then tried again.
func (g *Group) ShareDomain(encoded []byte) error {
	g.shared.post(map[string][]byte{keyDomain: encoded})
	if write, _ := g.shared.Problems(); write.Reason != "" {
		return errors.New(write.Message)
	}
	return nil
}
