package lab

// Hub returns the host of the control server and the relay, for a test that reroutes their traffic.
func (l *Lab) Hub() *Host { return l.hub }
