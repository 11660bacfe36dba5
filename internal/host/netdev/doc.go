// Package netdev has what the users of a kernel TUN share: one device for WireGuard that joins
// the TUN to another, and the host's forwarding switches. Which packet goes where is for a [Sorter] to say.
package netdev
