package upstream

import (
	"fmt"
	"reflect"
	"slices"
	"strings"
	"sync"

	"tailscale.com/types/key"
	"tailscale.com/wgengine/magicsock"
)

// weakKeys are the points of low order on Curve25519, in every encoding. No secret can be derived from one.
var weakKeys = func() (keys []key.DiscoPublic) {
	zeros, ones := strings.Repeat("00", 30), strings.Repeat("ff", 30)
	for _, text := range []string{
		"00" + zeros + "00", "01" + zeros + "00", "ec" + ones + "7f", "ed" + ones + "7f", "ee" + ones + "7f",
		"e0eb7a7c3b41b8ae1656e3faf19fc46ada098deb9c32b1fd866205165f49b800",
		"5f9c95bca3508c24b1d0b1559c83ef5b04445cc4581c8e86d8224eddd09f1157",
	} {
		var weak key.DiscoPublic
		_ = weak.UnmarshalText([]byte("discokey:" + text)) // a test reads each
		keys = append(keys, weak)
		raw := weak.AppendTo(nil)
		raw[31] |= 0x80 // X25519 ignores this bit
		_ = weak.UnmarshalText(fmt.Appendf(nil, "discokey:%x", raw))
		keys = append(keys, weak)
	}
	return keys
}()

func isWeak(discoKey key.DiscoPublic) bool { return slices.Contains(weakKeys, discoKey) }

// guardAgainstWeakKeys keeps a peer from ending the process with one of weakKeys. It can name one as a
// peer relay's, in a CallMeMaybeVia, where an unknown version is read as the zero key. It can also give one
// as its own, through control or through the tunnel. tsnet would derive a secret from it, and panic.
//
// tsnet derives none for a key that is in its tables already, and keeps an entry for as long as it has a user.
// So each weak key gets a secret that nobody shares, and a user that never leaves. Whoever claims
// such a key then cannot be understood, and all other peers and relays work as before. Only a rotation
// of the node's own key would clear the entries, and that is a debug call which we do not offer.
func guardAgainstWeakKeys(conn *magicsock.Conn) error {
	conn.PeerRelays() // makes the table of relays
	return reserveWeakKeys(reflect.ValueOf(conn).Elem())
}

func reserveWeakKeys(conn reflect.Value) (err error) {
	// reflect panics if a field has gone or has another type.
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("guard against peers' weak keys: this build's tailscale.com is not as expected: %v", cause)
		}
	}()
	manager := privateField(conn, "relayManager")
	for _, field := range []reflect.Value{privateField(conn, "mu"), privateField(manager, "discoInfoMu")} {
		mu := field.Addr().Interface().(sync.Locker)
		mu.Lock()
		defer mu.Unlock()
	}
	secrets, owners := privateField(conn, "discoInfo"), privateField(privateField(conn, "peerMap"), "nodesOfDisco")
	relays := privateField(manager, "discoInfoByServerDisco")

	info := reflect.New(secrets.Type().Elem().Elem())
	privateField(info.Elem(), "sharedKey").Set(reflect.ValueOf(key.NewDisco().Shared(key.NewDisco().Public())))
	for _, weak := range weakKeys {
		secrets.SetMapIndex(reflect.ValueOf(weak), info)
		owners.SetMapIndex(reflect.ValueOf(weak), setOfZero(owners.Type().Elem()))

		relay := reflect.New(relays.Type().Elem().Elem())
		privateField(relay.Elem(), "di").Set(info)
		handshakes := privateField(relay.Elem(), "work")
		handshakes.Set(setOfZero(handshakes.Type()))
		relays.SetMapIndex(reflect.ValueOf(weak), relay)
	}
	return nil
}

// setOfZero returns a set whose one member is the zero value, which no real user is.
func setOfZero(setType reflect.Type) reflect.Value {
	set := reflect.MakeMap(setType)
	set.SetMapIndex(reflect.Zero(setType.Key()), reflect.ValueOf(struct{}{}))
	return set
}

// privateField returns a field that can be set. It panics if there is none of that name.
func privateField(of reflect.Value, name string) reflect.Value {
	field := of.FieldByName(name)
	if !field.IsValid() {
		panic(fmt.Sprintf("%s has no field %s", of.Type(), name))
	}
	return reflect.NewAt(field.Type(), field.Addr().UnsafePointer()).Elem()
}
