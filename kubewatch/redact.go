package kubewatch

import "fmt"

// Format prints only the Secret's name, whatever the verb. tsnet puts its store in errors.
func (s *StateSecret) Format(f fmt.State, _ rune) { fmt.Fprint(f, s.ref.String()) }

// Format prints none of the keys that the replicas share.
func (*Group) Format(f fmt.State, _ rune) { fmt.Fprint(f, "[group of replicas]") }
